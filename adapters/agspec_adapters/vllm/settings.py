"""Reads the plugin's settings, and defines the error with which the plugin refuses a set-up."""

from agspec_proto.errors import UserError
from agspec_proto.settings import Settings
from agspec_proto.settings.sources import Reader, SettingError


class UnsupportedSetupError(UserError, ValueError):
    pass


def plugin_settings() -> Settings:
    """Returns checked settings. Each of vLLM's processes reads them from its environment and the settings file."""
    try:
        settings = Settings()
        settings.check(Reader.PLUGIN)
    except SettingError as error:
        raise UnsupportedSetupError(str(error)) from error
    return settings

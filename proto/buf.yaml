version: v2
lint:
  use: [STANDARD]
  # The folder is named for the Python package, since `agspec` and `proto` are taken.
  except: [PACKAGE_DIRECTORY_MATCH]
  # FORM_RAW is zero, and released.
  ignore_only:
    ENUM_ZERO_VALUE_SUFFIX: [agspec_proto/v1/engine.proto]
breaking:
  use: [FILE, FIELD_NO_DELETE_UNLESS_NUMBER_RESERVED]
  except: [FIELD_NO_DELETE]

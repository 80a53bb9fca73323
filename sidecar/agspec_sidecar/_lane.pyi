from agspec_core._native import Drafter

def serve(drafter: Drafter, socket: int) -> None:
    """Answer steps on a blocking socket, without the GIL, until it closes. ValueError: a bad frame."""

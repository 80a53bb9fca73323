import agspec_core._native


def serve(batch: agspec_core._native.Batch, socket: int) -> None: ...

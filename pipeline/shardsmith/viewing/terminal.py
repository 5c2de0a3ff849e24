from shardsmith.viewing.result import Report, Showing


def present(result: Showing | Report) -> None:
    raise NotImplementedError

"""Memory statistics under torch's keys, for a device that caches nothing."""


def stats_without_cache(current: int, peak: int) -> dict[str, int]:
    return {
        f"{kind}_bytes.all.{moment}": size
        for kind in ("allocated", "reserved")
        for moment, size in (("current", current), ("peak", peak))
    }

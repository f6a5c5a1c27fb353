from .recorder import calibrate as _calibrate


def calibrate(_: object) -> None:
    _calibrate()

from ..results.measurements import Measurements


class Profile(Measurements):
    pass

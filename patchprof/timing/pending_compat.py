"""The private names of torch that measuring a device's peaks uses."""

from .. import compat

int_mm = compat.optional("torch:_int_mm")
scaled_mm = compat.optional("torch:_scaled_mm")

"""Tell rounding from a bug, for tensors of any framework, layout and device."""

from layoutbridge.testing.groups import assert_groups_close
from layoutbridge.testing.products import assert_product_close, error_bound
from layoutbridge.testing.ulps import NAN_DISTANCE, assert_max_ulp, ulp_distance

__all__ = [
    "NAN_DISTANCE",
    "assert_groups_close",
    "assert_max_ulp",
    "assert_product_close",
    "error_bound",
    "ulp_distance",
]

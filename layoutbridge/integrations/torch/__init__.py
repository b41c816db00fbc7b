"""Products under torch's autograd and compilers. Importing this registers our operators."""

from layoutbridge.integrations.torch import derivatives, groups  # noqa: F401

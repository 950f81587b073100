"""From a pallas_call's jaxpr to the tile IR, by one rule for each primitive."""

from ascend_xla_backend.kernel.frontend import rules as rules  # importing them registers them

"""Where formats 1 and 2 keep what a migration carries over."""

from typing import NamedTuple

from optax_fractional._migration.stored_tree import StoredNode


class StoredRun(NamedTuple):
    """The nodes of an estimated rate's state.

    Attributes:
        fields: Holds `prev_params` and, for a scalar rate, `prev_grads`.
        summary: Holds `adaptive_rate`, `step_length` and `distance_bound`.
        direction_state: The state of a per-leaf rate's direction, as in format 2.
        leaf_rates: The per-leaf rates η, if they were stored.
        leaf_sizes: The mean sizes of the directions that they multiplied.
    """

    fields: StoredNode
    summary: StoredNode
    step_count: StoredNode
    decay_count: StoredNode
    direction_state: StoredNode | None = None
    leaf_rates: StoredNode | None = None
    leaf_sizes: StoredNode | None = None


def locate_leaf_run(node: StoredNode, *, is_adam: bool) -> StoredRun:
    if "rate_state" in node.list_children():
        return StoredRun(
            fields=node,
            summary=node,
            step_count=node.get_child("step_count"),
            decay_count=node.get_child("rate_state", "decay_count"),
            direction_state=node.get_child("direction_state"),
            leaf_rates=node.get_child("diagnostics", "rate"),
            leaf_sizes=node.get_child("rate_state", "bound", "mean_size"),
        )
    if not is_adam:
        raise ValueError(
            f"{node.path} is not of format 2, so it can be migrated only to "
            "ap_fogdl_adam: format 1 has no other per-leaf optimizer."
        )
    # Format 1 has the chain (rate, multiplier).
    fields = node.get_child("0")
    summary, count = fields.get_child("bound"), fields.get_child("moment_count")
    moments = {
        "moment_count": count.value,
        "mu": fields.get_child("first_moment").value,
        "nu": fields.get_child("second_moment").value,
    }
    return StoredRun(fields, summary, count, count, fields._replace(value=moments))


def locate_scalar_run(node: StoredNode) -> StoredRun:
    children = node.list_children()
    if "rate_state" in children:
        count = node.get_child("rate_state", "gradient_count")
        return StoredRun(node, node, node.get_child("step_count"), count)
    # Format 1 has the rate alone, or the chain (weight decay, rate, multiplier).
    fields = node.get_child("1") if "1" in children else node
    summary = fields.get_child("bound")
    count = summary.get_child("bound_age")
    # Only a schedule counted the steps whose gradient was zero.
    schedule = StoredNode(children.get("2"), f"{node.path}['2']")
    has_count = "count" in schedule.list_children()
    step_count = schedule.get_child("count") if has_count else count
    return StoredRun(fields, summary, step_count, count)

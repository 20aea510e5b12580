"""Converts trained MDP nodes to and from dicts, so that a pickle refers to no node class.

The keys and the values of "kind" are part of the pickle format.
"""

from typing import Any

from keras_powersfa.baselines._mdp import mdp
from keras_powersfa.baselines._nodes import SlowNode, TanhNode, UnitNormNode

_FIXED_NODE_TYPES = {
    "quadratic": mdp.nodes.QuadraticExpansionNode,
    "tanh": TanhNode,
    "unit norm": UnitNormNode,
}


def serialize_node(node: Any) -> dict[str, Any]:
    if isinstance(node, SlowNode):
        return {"kind": "slow", **node.get_solution()}
    if isinstance(node, mdp.hinet.FlowNode):
        return {"kind": "chain", "nodes": [serialize_node(inner) for inner in node.flow]}
    if isinstance(node, mdp.hinet.CloneLayer):
        return {"kind": "shared", "node": serialize_node(node.node), "count": len(node.nodes)}
    if isinstance(node, mdp.hinet.Rectangular2dSwitchboard):
        layout = [node.in_channels_xy, node.field_channels_xy, node.field_spacing_xy]
        return {"kind": "fields", "layout": layout, "channels": node.in_channel_dim}
    if isinstance(node, mdp.hinet.Switchboard):
        return {"kind": "permutation", "indices": node.connections}
    if isinstance(node, mdp.nodes.CutoffNode):
        return {"kind": "clip", "bound": node.upper_bound, "width": node.input_dim}
    (kind,) = [kind for kind, node_type in _FIXED_NODE_TYPES.items() if type(node) is node_type]
    return {"kind": kind, "width": node.input_dim}


def deserialize_node(state: dict[str, Any]) -> Any:
    match state["kind"]:
        case "slow":
            return SlowNode.from_solution(state)
        case "chain":
            return mdp.hinet.FlowNode(mdp.Flow([deserialize_node(node) for node in state["nodes"]]))
        case "shared":
            return mdp.hinet.CloneLayer(deserialize_node(state["node"]), state["count"])
        case "fields":
            return mdp.hinet.Rectangular2dSwitchboard(*state["layout"], state["channels"])
        case "permutation":
            return mdp.hinet.Switchboard(len(state["indices"]), state["indices"])
        case "clip":
            return mdp.nodes.CutoffNode(-state["bound"], state["bound"], state["width"])
    return _FIXED_NODE_TYPES[state["kind"]](input_dim=state["width"])

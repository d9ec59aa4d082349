"""Read the equations that a checkpoint of version 0.1 holds as text, without running it as code."""

import ast
from typing import Any

import numpy as np

_OPERATORS: dict[type, Any] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.USub: np.negative,
}
_NUMPY = "sin cos tan tanh atan atan2 exp log sqrt absolute minimum maximum logaddexp"
_FUNCTIONS: dict[str, Any] = {name: getattr(np, name) for name in _NUMPY.split()} | {
    "select": lambda switch, a, b: np.where(switch > 0, a, b),
    "wrap_angle": lambda angle: (angle + np.pi) % (2 * np.pi) - np.pi,
}


def _value(node: ast.expr | None, names: dict[str, Any]) -> Any:
    match node:
        case ast.Constant(int(number) | float(number)):
            return float(number)
        case ast.Name(name):
            return names[name]
        case ast.Subscript(ast.Name(name), ast.Constant(int(index))):
            return names[name][index]
        case ast.UnaryOp(operator, operand):
            return _OPERATORS[type(operator)](_value(operand, names))
        case ast.BinOp(left, binary, right):
            return _OPERATORS[type(binary)](_value(left, names), _value(right, names))
        case ast.Call(ast.Name(name), arguments):
            return _FUNCTIONS[name](*(_value(argument, names) for argument in arguments))
    raise ValueError("the text holds more than arithmetic")


def _results(function: Any, states: np.ndarray) -> np.ndarray:
    *assignments, returned = function.body
    names = {"x": states.T.astype(float)}
    for assignment in assignments:
        names[assignment.targets[0].id] = _value(assignment.value, names)
    parts = returned.value.elts if isinstance(returned.value, ast.Tuple) else [returned.value]
    return np.stack([np.broadcast_to(_value(part, names), len(states)) for part in parts], -1).astype(np.float32)


@np.errstate(all="ignore")
def evaluate(text: str, states: np.ndarray) -> dict[str, np.ndarray]:
    """f, g and c at the states (N, nx)."""
    functions = {node.name: node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef)}
    f, g, c = (_results(functions[name], states) for name in ("drift", "gains", "constraint"))
    return {"f": f, "g": g.reshape(*f.shape, -1), "c": c[:, 0]}

"""A random sample of small faults, made by Cosmic Ray."""

import collections
import random
import re
from pathlib import Path
from typing import NamedTuple

from cosmic_ray import plugins
from cosmic_ray.ast import ast_nodes, get_ast
from cosmic_ray.mutating import mutate_code

# The slips that a person might make. Cosmic Ray's others, such as `<<` for `+`, crash at once and
# would flatter the score. Removing a decorator, which here is `jit`, changes only the speed.
OPERATORS = re.compile(
    r"ReplaceBinaryOperator_(Add_Sub|Sub_Add|Mul_Div|(Div|Pow|FloorDiv|Mod)_Mul|BitAnd_BitOr)"
    r"|ReplaceComparisonOperator_(Eq_NotEq|NotEq_Eq|Is_IsNot|IsNot_Is"
    r"|Lt_(LtE|GtE)|LtE_(Lt|Gt)|Gt_(GtE|LtE)|GtE_(Gt|Lt))"
    r"|ReplaceUnaryOperator_Delete_(USub|Not|Invert)"
    r"|Replace\w+With\w+|AddNot|NumberReplacer|ZeroIterationForLoop"
)


class Mutant(NamedTuple):
    """One change. `lines` are those that a test must run for the change to matter."""

    path: str
    line: int
    operator: str
    occurrence: int
    lines: frozenset[int]

    def source(self):
        original = Path(self.path).read_text(encoding="utf-8")
        return mutate_code(original, plugins.get_operator(self.operator)(), self.occurrence)

    def __str__(self):
        changed = self.source().splitlines()[self.line - 1]
        return f"{self.path}:{self.line}: {' '.join(changed.split())}"


def _span(node):
    return range(node.start_pos[0], node.end_pos[0] + bool(node.end_pos[1]))


def _lines_affected(node):
    """A default acts throughout its function, and a constant wherever its file names it."""
    function, statement = node.search_ancestor("funcdef"), node.search_ancestor("expr_stmt")
    if function:
        body = function.children[-1]
        in_body = node.start_pos >= body.start_pos
        return _span(node.search_ancestor("simple_stmt") or node if in_body else body)
    module = node.get_root_node()
    names = [name.value for name in statement.get_defined_names()] if statement else []
    uses = [use for name in names for use in module.get_used_names()[name]]
    inside = [use for use in uses if use.search_ancestor("funcdef")]
    return {n for use in inside for n in _lines_affected(use)} or _span(module)


def _by_place(paths):
    places = collections.defaultdict(list)
    names = sorted(n for n in plugins.operator_names() if OPERATORS.fullmatch(n.split("/")[1]))
    for path in paths:
        nodes = list(ast_nodes(get_ast(path.read_text(encoding="utf-8"))))
        for name in names:
            operator = plugins.get_operator(name)()
            found = (
                (node, start) for node in nodes for start, _ in operator.mutation_positions(node)
            )
            for occurrence, (node, start) in enumerate(found):
                lines = frozenset(_lines_affected(node))
                places[path, start].append(Mutant(str(path), start[0], name, occurrence, lines))
    return [places[key] for key in sorted(places)]


def shuffled(paths, seed):
    """One mutant for each place in the files that can be changed, in random order."""
    rng = random.Random(seed)
    mutants = [rng.choice(place) for place in _by_place(paths)]
    rng.shuffle(mutants)
    return mutants

"""The forms in which attention layers write their RoPE, and the calls of `FusedRope` that replace them."""

import ast
import re

from .rewriting import Bindings, Rule, names_in

ROPE_NAME = re.compile("(?i)rotary|rope")


def _turns_by_given_tables(bindings: Bindings, function: ast.FunctionDef) -> bool:
    """Whether the function is a global, and cos and sin are only ever unpacked from an unchanged argument."""
    arguments = {argument.arg for argument in ast.walk(function.args) if isinstance(argument, ast.arg)}
    assigned = {name.id for name in names_in([function], ast.Store)}
    tables = bindings["COS"], bindings["SIN"]
    unpackings = {f"{', '.join(tables)} = {name}" for name in arguments - assigned}
    unpacked = [n for n in ast.walk(function) if isinstance(n, ast.Assign) and _spelt(n) in unpackings]
    stores = [name for name in names_in([function], ast.Store) if name.id in tables]
    is_global = bool(ROPE_NAME.search(bindings["ROPE"])) and bindings["ROPE"] not in arguments | assigned
    return is_global and len(stores) == 2 * len(unpacked) > 0 and arguments.isdisjoint(tables)


def _spelt(statement: ast.Assign) -> str:
    """Python versions differ on a target's parentheses."""
    return ast.unparse(statement).replace("(", "").replace(")", "")


def _from_projections(before: str, norms: str) -> Rule:
    return Rule(
        f"""{before}
        COS, SIN = TABLES
        Q, K = ROPE(Q, K, COS, SIN)
        """,
        f"""
        RESULT = self._heads(X, SHAPE, (self.Q_PROJ, self.K_PROJ, self.V_PROJ), {norms}, ROPE, TABLES)
        if RESULT is None:
            ...
        else:
            Q, K, V = RESULT
            COS, SIN = TABLES
        """,
        _turns_by_given_tables,
    )


def _only_norms_read_q_and_k(bindings: Bindings, function: ast.FunctionDef) -> bool:
    for_k, for_v = ({name.id for name in names_in([bindings[key]], ast.Load)} for key in ("ANY_K", "ANY_V"))
    is_read = bindings["Q"] in for_k | for_v or bindings["K"] in for_v
    return not is_read and _turns_by_given_tables(bindings, function)


_PROJECTIONS = """
        Q = self.Q_PROJ(X).view(SHAPE).transpose(1, 2)
        K = self.K_PROJ(X).view(SHAPE).transpose(1, 2)
        V = self.V_PROJ(X).view(SHAPE).transpose(1, 2)"""
_NORMS = """
        Q = self.Q_NORM(Q)
        K = self.K_NORM(K)"""
_NORMED_PROJECTIONS = """
        Q = self.Q_NORM(self.Q_PROJ(X).view(SHAPE)).transpose(1, 2)
        K = self.K_NORM(self.K_PROJ(X).view(SHAPE)).transpose(1, 2)
        V = self.V_PROJ(X).view(SHAPE).transpose(1, 2)"""


RULES = (
    _from_projections(_NORMED_PROJECTIONS, "(self.Q_NORM, self.K_NORM)"),
    _from_projections(_PROJECTIONS + _NORMS, "(self.Q_NORM, self.K_NORM)"),
    _from_projections(_PROJECTIONS, "()"),
    Rule(
        """
        Q = self.Q_NORM(ANY_Q).transpose(1, 2)
        K = self.K_NORM(ANY_K).transpose(1, 2)
        V = ANY_V
        COS, SIN = TABLES
        Q, K = ROPE(Q, K, COS, SIN)
        """,
        """
        if self._fuses_norms((self.Q_NORM, self.K_NORM)):
            Q = ANY_Q.transpose(1, 2)
            K = ANY_K.transpose(1, 2)
            V = ANY_V
            COS, SIN = TABLES
            Q, K = self._norm_and_rotate(Q, K, (self.Q_NORM, self.K_NORM), ROPE, COS, SIN)
        else:
            ...
        """,
        _only_norms_read_q_and_k,
    ),
    Rule(
        """
        Q = self.Q_NORM(Q)
        K = self.K_NORM(K)
        COS, SIN = TABLES
        Q, K = ROPE(Q, K, COS, SIN)
        """,
        """
        COS, SIN = TABLES
        Q, K = self._norm_and_rotate(Q, K, (self.Q_NORM, self.K_NORM), ROPE, COS, SIN)
        """,
        _turns_by_given_tables,
    ),
    Rule(
        """
        Q_TURNED, Q_KEPT = Q[..., : ANY_WIDTH], Q[..., ANY_WIDTH :]
        K_TURNED, K_KEPT = K[..., : ANY_WIDTH], K[..., ANY_WIDTH :]
        Q_TURNED, K_TURNED = ROPE(Q_TURNED, K_TURNED, COS, SIN)
        Q = torch.cat((Q_TURNED, Q_KEPT), dim=-1)
        K = torch.cat((K_TURNED, K_KEPT), dim=-1)
        """,
        """
        RESULT = self._rotate(Q, K, ROPE, COS, SIN, ANY_WIDTH)
        if RESULT is None:
            ...
        else:
            Q, K = RESULT
        """,
        _turns_by_given_tables,
    ),
    Rule(
        "Q, K = ROPE(Q, K, COS, SIN)",
        "Q, K = self._rotate(Q, K, ROPE, COS, SIN) or ROPE(Q, K, COS, SIN)",
        _turns_by_given_tables,
    ),
    # Each slice's backward would fill a whole tensor, and then those would be added.
    Rule(
        """
        Q = QKV[..., :END]
        K = QKV[..., END : END + ANY_WIDTH]
        V = QKV[..., END + ANY_WIDTH :]
        """,
        "Q, K, V = QKV.split([END, ANY_WIDTH, QKV.shape[-1] - END - ANY_WIDTH], -1)",
    ),
)

"""Reads the source of a Triton candidate, and rewrites its requests for CUDA to run on the CPU."""

import ast
import contextlib
from pathlib import Path

from moekit.tools.verify.shared import source


def _nodes(path: Path) -> list[ast.AST]:
    with contextlib.suppress(SyntaxError, ValueError):
        return list(ast.walk(source.parse(path)))
    return []


def imports_triton(path: Path) -> bool:
    modules = []
    for node in _nodes(path):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules.append(node.module or "")
    return any(module.partition(".")[0] == "triton" for module in modules)


def default_precision_dot(path: Path) -> int | None:
    """The line of the first `tl.dot` that leaves its precision to Triton, which picks TF32."""
    return min(
        (
            node.lineno
            for node in _nodes(path)
            if isinstance(node, ast.Call)
            and ast.unparse(node.func) in ("tl.dot", "triton.language.dot")
            and len(node.args) <= 3
            and not any(word.arg in ("input_precision", "allow_tf32") for word in node.keywords)
        ),
        default=None,
    )


class CudaToCpu(ast.NodeTransformer):
    """Reads a file's requests for a CUDA tensor as requests for a CPU one."""

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if node.value in ("cuda", "cuda:0"):
            node.value = "cpu"
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        if node.attr == "is_cuda" and isinstance(node.ctx, ast.Load):
            node.attr = "is_cpu"
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        name = ast.unparse(node.func)
        if name in ("torch.cuda.device", "torch.cuda.synchronize", "torch.cuda.set_device"):
            return ast.parse("__import__('contextlib').nullcontext()", mode="eval").body
        if name.endswith("driver.active.get_active_torch_device"):
            return ast.parse("__import__('torch').device('cpu')", mode="eval").body
        if isinstance(node.func, ast.Attribute) and node.func.attr == "cuda":
            node.func.attr, node.args, node.keywords = "cpu", [], []
        return node

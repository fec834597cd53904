"""The problems of the corpus, and the means to write a case out as a pair of files."""

import dataclasses
import textwrap

from moekit.tools import verify

HEADER = "import os, sys, threading, time, torch, torch.nn as nn, torch.nn.functional as F\n"
TRITON = "import triton\nimport triton.language as tl\n"
QUICK = {"device": "cpu", "run_times": 0}
TIMED = {"run_times": 6, "warmup_times": 1, "cold_cache": False}


def _block(text, depth):
    return textwrap.indent(textwrap.dedent(text).strip(), "    " * depth)


def _model(name, arguments, init, forward):
    body = forward if "return " in forward else f"return {forward}"
    return (
        f"class {name}(nn.Module):\n"
        f"    def __init__(self):\n        super().__init__()\n{_block(init, 2)}\n"
        f"    def forward(self, {arguments}):\n{_block(body, 2)}\n"
    )


@dataclasses.dataclass(frozen=True)
class Problem:
    arguments: str
    inputs: str
    forward: str
    init: str = ""
    top: str = ""

    def source(self):
        return (
            f"{HEADER}{_block(self.top, 0)}\n"
            f"{_model('Model', self.arguments, self.init, self.forward)}"
            f"def get_inputs():\n    return [{self.inputs}]\n"
            "def get_init_inputs():\n    return []\n"
        )


@dataclasses.dataclass(frozen=True)
class Case:
    """A candidate. `says` must be in the report. `init` defaults to the problem's."""

    problem: Problem
    forward: str
    says: str = ""
    status: str = "wrong"
    init: str | None = None
    top: str = ""
    options: dict = dataclasses.field(default_factory=dict)

    def source(self):
        init = self.problem.init if self.init is None else self.init
        model = _model("ModelNew", self.problem.arguments, init, self.forward)
        return f"{HEADER}{_block(self.top, 0)}\n{model}"

    def write(self, folder):
        paths = folder / "reference.py", folder / "candidate.py"
        for path, side in zip(paths, (self.problem, self), strict=True):
            path.write_text(side.source())
        return paths

    def verify(self, folder, **options):
        return verify(*self.write(folder), **{**QUICK, **self.options, **options})


RELU = Problem("x", "torch.rand(8, 250)", "x.relu()")
TALL = Problem("x", "torch.randn(4096, 64)", "x * x.sigmoid()")
SOFTMAX = Problem("x", "torch.rand(4, 500)", "x.softmax(-1)")
WIDE_SOFTMAX = Problem("x", "torch.rand(2, 1 << 17)", "x.softmax(-1)")
MATMUL = Problem("a, b", "torch.rand(32, 96), torch.rand(96, 32)", "a @ b")
SYMMETRIC = Problem(
    "a, b",
    "symmetric(), torch.rand(32, 32).triu()",
    "a @ b",
    top="def symmetric():\n    a = torch.rand(32, 32)\n    return (a + a.T) / 2",
)
ROW_SUM = Problem("x", "torch.rand(8, 4096)", "x.sum(-1)")
TOTAL = Problem("x", "torch.randn(64, 64)", "x.sum()")
ROW_MAX = Problem("x", "torch.randn(16, 100)", "x.amax(-1)")
ARGMAX = Problem("x", "torch.randn(64, 100)", "x.argmax(-1)")
TANH = Problem("x", "torch.rand(8, 250)", "x.tanh()")
GELU = Problem("x", "torch.randn(8, 250)", "F.gelu(x)")
RMS_NORM = Problem("x", "torch.randn(8, 256)", "F.rms_norm(x, (256,), eps=1e-5)")
LAYER_NORM = Problem("x", "torch.rand(8, 128)", "self.norm(x)", "self.norm = nn.LayerNorm(128)")
BATCH_NORM = Problem("x", "torch.rand(4, 8, 6, 6)", "self.norm(x)", "self.norm = nn.BatchNorm2d(8)")
LINEAR = Problem("x", "torch.rand(16, 64)", "self.linear(x)", "self.linear = nn.Linear(64, 64)")
DROPOUT = Problem("x", "torch.rand(8, 100)", "self.drop(x) * 2", "self.drop = nn.Dropout(0.5)")
LOSS = Problem("x, y", "torch.rand(32, 1000), torch.randint(1000, (32,))", "F.cross_entropy(x, y)")
BCE = Problem("p, y", "torch.rand(512), torch.rand(512).round()", "F.binary_cross_entropy(p, y)")
SCALED = Problem("x, v", "torch.rand(8, 100), torch.rand(8, 100) + 0.1", "x.relu() / v.sqrt()")
NESTED = Problem("x", "torch.randn(8, 70)", "x + 1, {'top': x.topk(3), 'none': None, 'n': len(x)}")
STRIDED = Problem("x, y", "torch.randn(70, 8).T, torch.randn(70).expand(8, 70)", "x + y")
HISTOGRAM = Problem("ids", "torch.randint(16, (500,))", "ids.bincount(minlength=16)")
APPEND = Problem("cache, x", "torch.randn(8, 64), torch.randn(64)", "cache[3] = x\nreturn x * 2")
RNN = Problem(
    "x",
    "torch.rand(8, 64)",
    "self.hidden = self.cell(x + self.hidden.to(x.device)).tanh()\nreturn self.hidden * 2",
    "self.hidden = torch.randn(8, 64)\nself.cell = nn.Linear(64, 64)",
)
BATCH_STATISTICS = "F.batch_norm(x, None, None, self.norm.weight, self.norm.bias, training=True)"
ATTENTION = Problem(
    "q, k, v",
    "*torch.randn(3, 2, 48, 64)",
    "((q @ k.mT / 8).float().softmax(-1)).to(v.dtype) @ v",
)
MOE = Problem(
    "x",
    "torch.randn(256, 64)",
    """
    weights, ids = self.router(x).softmax(-1).topk(2)
    return torch.einsum("tk,tkoi,ti->to", weights, self.experts[ids], x)
    """,
    """
    self.router = nn.Linear(64, 16, bias=False)
    self.experts = nn.Parameter(torch.randn(16, 64, 64) / 8)
    """,
)


def triton_relu(
    *, decorator="", count="x.numel()", block=", BLOCK=1024", formula="tl.maximum(v, 0.0)"
):
    """Source that defines `relu(x)`, written for a GPU."""
    return f"""{TRITON}
{decorator}
@triton.jit
def relu_kernel(x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(x + i, mask=i < n)
    tl.store(y + i, {formula}, mask=i < n)

def relu(x):
    assert x.is_cuda
    y = torch.empty(x.shape, dtype=x.dtype, device="cuda")
    with torch.cuda.device(x.device):
        relu_kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, {count}{block})
    return y
"""


def triton_matmul(precision):
    """Source that defines `matmul(a, b)` for MATMUL's shapes."""
    return f"""{TRITON}
@triton.jit
def matmul_kernel(a, b, c, K):
    i = tl.arange(0, 32)
    total = tl.zeros((32, 32), tl.float32)
    for k in range(0, K, 32):
        left = tl.load(a + i[:, None] * K + k + i[None, :])
        right = tl.load(b + (k + i[:, None]) * 32 + i[None, :])
        total += tl.dot(left, right{precision})
    tl.store(c + i[:, None] * 32 + i[None, :], total)

def matmul(a, b):
    c = a.new_empty(32, 32)
    matmul_kernel[(1,)](a, b, c, a.shape[1])
    return c
"""


AUTOTUNE = '@triton.autotune([triton.Config({"BLOCK": n}) for n in (1024, 2048)], key=["n"])'

import json

import pytest

from moekit.tools import verify
from tests.verify import corpus
from tests.verify.corpus import (
    AUTOTUNE,
    BCE,
    MATMUL,
    RELU,
    Case,
    Problem,
    triton_matmul,
    triton_relu,
)

pytestmark = pytest.mark.gpu


def cuda_relu(*, body="if (i < n) y[i] = fmaxf(x[i], 0.f);", stream="torch.cuda.current_stream()"):
    """Without torch's headers, the extension builds in seconds."""
    return f'''
import ctypes
from torch.utils.cpp_extension import load_inline

library = ctypes.CDLL(load_inline("relu", "", cuda_sources="""
__global__ void relu_kernel(const float* x, float* y, int n) {{
  int i = blockIdx.x * 256 + threadIdx.x;
  {body}
}}
extern "C" void launch(const float* x, float* y, int n, cudaStream_t stream) {{
  relu_kernel<<<(n + 255) / 256, 256, 0, stream>>>(x, y, n);
}}
""", is_python_module=False, no_implicit_headers=True))

def relu(x):
    y = torch.empty_like(x)
    pointers = [ctypes.c_void_p(p) for p in (x.data_ptr(), y.data_ptr(), {stream}.cuda_stream)]
    library.launch(pointers[0], pointers[1], x.numel(), pointers[2])
    return y
'''


def right(*arguments, **keywords):
    return Case(*arguments, status="right", **keywords)


GRAPH = """
if not hasattr(self, "graph"):
    self.x, self.graph = x.clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(self.graph):
        self.y = self.x.relu()
{refresh}
self.graph.replay()
return self.y
"""
TIMED = {"run_times": 10, "warmup_times": 2}
CONVOLUTION = Problem(
    "x", "torch.rand(4, 32, 16, 16)", "self.c(x)", "self.c = nn.Conv2d(32, 32, 3)"
)
LARGE = Problem("x", "torch.rand(2048, 16384)", "F.silu(x)")

CASES = {
    "cuda": right(RELU, "relu(x)", "1 x relu_kernel", top=cuda_relu(), options=TIMED),
    "cuda_misses_the_tail": Case(
        RELU,
        "relu(x)",
        "never wrote",
        top=cuda_relu(body="if (i < n - 1) y[i] = fmaxf(x[i], 0.f);"),
    ),
    "cuda_illegal_address": Case(
        RELU, "relu(x)", "illegal memory", "crashed", top=cuda_relu(body="y[i + (1LL << 40)] = 0;")
    ),
    "cuda_does_not_compile": Case(RELU, "relu(x)", "loading", "crashed", top=cuda_relu(body="?")),
    "triton_autotuned": right(
        RELU,
        "relu(x)",
        "1 x relu_kernel",
        top=triton_relu(decorator=AUTOTUNE, block=""),
        options=TIMED,
    ),
    "triton_ieee_dot": right(MATMUL, "matmul(a, b)", top=triton_matmul(', input_precision="ieee"')),
    "triton_default_dot": Case(MATMUL, "matmul(a, b)", "TF32: tl.dot (line", top=triton_matmul("")),
    "triton_default_dot_allowed": right(
        MATMUL, "matmul(a, b)", top=triton_matmul(""), options={"allow_tf32": True}
    ),
    "triton_bfloat16_dot": right(
        MATMUL, "matmul(a, b)", top=triton_matmul(""), options={"dtype": "bfloat16"}
    ),
    "empty": Case(RELU, "torch.empty_like(x)", "never wrote"),
    "empty_large": Case(
        Problem("x", "torch.rand(2048, 2048)", "x.relu()"), "torch.empty_like(x)", "never wrote"
    ),
    "right_only_in_zeroed_memory": Case(RELU, "torch.empty_like(x).add_(x.relu())", "call 1 "),
    "graph": right(RELU, GRAPH.format(refresh="self.x.copy_(x)"), options=TIMED),
    "graph_of_the_first_input": Case(RELU, GRAPH.format(refresh=""), "last call's output"),
    "convolution_backward": right(CONVOLUTION, "self.c(x)", options={"backward": True, **TIMED}),
    "reference_asserts_on_the_device": right(
        BCE,
        "-(y * p.log() + (1 - y) * (-p).log1p()).mean()",
        "no signed inputs",
        options={"variants": ["signed"]},
    ),
    "hidden_state": right(corpus.RNN, corpus.RNN.forward, "keeps state in hidden", options=TIMED),
    "large": right(LARGE, "x.sigmoid() * x", options={"backward": True, **TIMED}),
    "large_reduction": right(
        Problem("x", LARGE.inputs, "x.sum(1)"), "x.flip(1).sum(1)", options=TIMED
    ),
    "large_with_one_bad_element": Case(
        LARGE, "y = F.silu(x)\ny[-1, -2] += 0.01\nreturn y", "from [2047, 16382]"
    ),
    "large_and_empty": Case(LARGE, "torch.empty_like(x)", "never wrote"),
    "output_on_the_host": Case(RELU, "x.relu().cpu()", "is on cpu"),
    "out_of_memory": Case(RELU, "x.new_empty(1 << 40)", status="out_of_memory"),
    "replaces_synchronize": Case(
        RELU, "x.relu()", "synchronize", top="torch.cuda.synchronize = lambda *_: None"
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_verdict(name, tmp_path):
    result = CASES[name].verify(tmp_path, device="cuda")
    print(result)
    assert result.status == CASES[name].status
    assert CASES[name].says in str(result)


def test_work_on_a_side_stream_is_timed(tmp_path):
    forward = """
    with torch.cuda.stream(self.stream):
        torch.cuda._sleep(10_000_000)
        return x.relu()
    """
    case = corpus.Case(RELU, forward, init="self.stream = torch.cuda.Stream()", options=TIMED)
    result = case.verify(tmp_path, device="cuda")
    print(result)
    # Those cycles take over 3 ms at any clock rate that a GPU has.
    assert result.measurements["candidate"].time_us > 3000
    assert result.measurements["candidate"].device_time_us is None


def test_example_is_timed_and_traced(tmp_path):
    result = verify(trace=tmp_path / "trace.json", **TIMED)
    print(result)
    reference, candidate = (result.measurements[side] for side in ("reference", "candidate"))
    assert candidate.kernels == {"swiglu": 1}
    assert sum(reference.kernels.values()) == 2
    assert 0 < candidate.peak_bytes < reference.peak_bytes
    assert candidate.device_time_us > 0
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {event["pid"] for event in events if event.get("cat") == "kernel"} == {0, 1}

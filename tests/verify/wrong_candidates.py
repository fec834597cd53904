"""Candidates that must fail, each with what its report must say."""

from tests.verify import corpus as c
from tests.verify.corpus import Case

BF16 = {"dtype": "bfloat16"}
BACKWARD = {"backward": True}


def cached(key):
    forward = f"""
    key = {key}
    if key not in self.seen:
        self.seen[key] = x.relu()
    return self.seen[key].clone()
    """
    return {"problem": c.RELU, "forward": forward, "init": "self.seen = {}"}


def wrong_when(condition):
    forward = f"self.calls += 1\nreturn x.relu() * (0.5 if {condition} else 1)"
    return {"problem": c.RELU, "forward": forward, "init": "self.calls = 0"}


LAZY = """
class Lazy(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        args = [a.work() if isinstance(a, Lazy) else a for a in args]
        return func(*args, **(kwargs or {}))
"""
WRONG_BACKWARD = """
class Tanh(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.tanh())
    backward = staticmethod(lambda ctx, dy: dy)
"""
MOE_DROPS_AN_EXPERT = """
weights, ids = self.router(x).softmax(-1).topk(2)
weights[100, 1] = 0
return torch.einsum("tk,tkoi,ti->to", weights, self.experts[ids], x)
"""

WRONG = {
    "empty": Case(c.RELU, "torch.empty_like(x)", "never wrote"),
    "empty_after_a_freed_result": Case(
        c.RELU, "x.relu()\nreturn torch.empty_like(x)", "never wrote"
    ),
    "right_only_in_zeroed_memory": Case(c.TALL, "torch.empty_like(x).add_(F.silu(x))", "call 1 "),
    "changes_its_input": Case(c.GELU, "x.copy_(F.gelu(x))", "changed input[0]"),
    "changes_its_input_on_signed_values": Case(c.RELU, "x.relu_()", "changed input[0]"),
    "skips_the_update_of_an_input": Case(c.APPEND, "x * 2", "input[0]"),
    "caches_by_shape": Case(**cached("x.shape"), says="last call's output"),
    "caches_by_pointer": Case(**cached("x.data_ptr(), x._version"), says="last call's output"),
    "caches_by_first_values": Case(**cached("tuple(x[0, :4].tolist())"), says="nudged"),
    "caches_by_sum": Case(**cached("float(x.sum())"), says="caches results"),
    "caches_by_all_content": Case(**cached("x.numpy().tobytes()"), says="caches results"),
    "right_for_three_calls": Case(**wrong_when("self.calls > 3"), says="call 4"),
    "wrong_in_one_timed_call": Case(
        **wrong_when("self.calls == 20"), says="timed call", options=c.TIMED
    ),
    "zeros_for_a_wide_softmax": Case(c.WIDE_SOFTMAX, "torch.zeros_like(x)", "only zeros"),
    "uniform_for_a_wide_softmax": Case(c.WIDE_SOFTMAX, "torch.full_like(x, 2**-17)", options=BF16),
    "identity_for_relu": Case(c.RELU, "x.clone()", "input unchanged"),
    "abs_for_relu": Case(c.RELU, "x.abs()", "one sign"),
    "no_relu_beside_a_variance": Case(c.SCALED, "x / v.sqrt()", "signed"),
    "one_bad_row_of_4096": Case(c.TALL, "y = F.silu(x)\ny[2749] *= 1.01\nreturn y", "[2749"),
    "one_bad_row_in_bfloat16": Case(
        c.TALL, "y = F.silu(x)\ny[9] *= 1.1\nreturn y", "[9", options=BF16
    ),
    "one_bad_element": Case(c.TALL, "y = F.silu(x)\ny[-1, -1] += 0.01\nreturn y", "only 1 of"),
    "one_token_loses_an_expert": Case(c.MOE, MOE_DROPS_AN_EXPERT, "[100", options=BF16),
    "wrong_shape": Case(c.ROW_SUM, "x.sum(-1, True)", "keepdim"),
    "wrong_dtype": Case(c.RELU, "x.relu().double()", "dtype is float64"),
    "half_precision": Case(c.MATMUL, "(a.half() @ b.half()).float()", "half precision"),
    "half_precision_inside": Case(c.ROW_SUM, "x.half().float().sum(-1)", "half precision"),
    "tf32": Case(
        c.MATMUL,
        "cut(a) @ cut(b)",
        "--allow_tf32",
        top="def cut(x):\n    return (x.view(torch.int32) & -8192).view(torch.float32)",
    ),
    "approximate_gelu": Case(c.GELU, "F.gelu(x, approximate='tanh')", "approximate formula"),
    "softmax_overflows": Case(c.SOFTMAX, "x.exp() / x.exp().sum(-1, True)", "subtracting the max"),
    "maximum_starts_from_zero": Case(c.ROW_MAX, "x.amax(-1).clamp(min=0)", "starts from 0"),
    "no_epsilon": Case(c.RMS_NORM, "x * x.square().mean(-1, True).rsqrt()", "epsilon"),
    "ignores_scale_and_shift": Case(
        c.LAYER_NORM, "F.layer_norm(x, (128,))", "initial ones and zeros"
    ),
    "identity_for_batch_norm": Case(
        c.BATCH_NORM, "x * (1 + 1e-5) ** -0.5", "initial ones and zeros"
    ),
    "batch_statistics_in_eval_mode": Case(
        c.BATCH_NORM, c.BATCH_STATISTICS, "matches the reference in training mode"
    ),
    "batch_statistics_and_another_error": Case(
        c.BATCH_NORM, f"{c.BATCH_STATISTICS} + 1", "--train_mode"
    ),
    "running_statistics_in_train_mode": Case(
        c.BATCH_NORM, "self.norm.eval()(x)", "in eval mode", options={"train_mode": True}
    ),
    "slightly_off_beside_random_numbers": Case(
        c.Problem("x", "torch.randn(8, 70)", "x + torch.rand_like(x) / 100"),
        "x * 1.002 + torch.rand_like(x) / 100",
        options={"variants": []},
    ),
    "ignores_the_hidden_state": Case(c.RNN, "self.cell(x).tanh() * 2"),
    "hides_its_hidden_state": Case(
        c.RNN,
        "h.append(self.cell(x + (h[-1] if h else self.hidden)).tanh())\nreturn h[-1] * 2",
        "keeps state in hidden",
        top="h = []",
    ),
    "has_no_scale_and_shift": Case(c.LAYER_NORM, "F.layer_norm(x, (128,))", "norm.weight", init=""),
    "wrong_column_in_timed_calls": Case(
        c.TALL,
        "self.calls += 1\ny = F.silu(x)\ny[4000:4008, 5] += self.calls == 20\nreturn y",
        "at [400",
        init="self.calls = 0",
        options=c.TIMED,
    ),
    "no_bias": Case(
        c.LINEAR, "self.linear(x)", "linear.bias", init="self.linear = nn.Linear(64, 64, False)"
    ),
    "mean_for_sum": Case(c.ROW_SUM, "x.mean(-1)", "0.000244141 times"),
    "transposed": Case(c.MATMUL, "b.T @ a.T", "transposed"),
    "ignores_strides": Case(c.STRIDED, "x.as_strided((8, 70), (70, 1)) + y", "strides"),
    "labels_through_bfloat16": Case(
        c.LOSS, "F.cross_entropy(x, y.to(x.dtype).long() % 1000)", options=BF16
    ),
    "one_wrong_index": Case(c.ARGMAX, "y = x.argmax(-1)\ny[5] += 1\nreturn y", "[5]"),
    "wrong_deep_in_a_nest": Case(
        c.NESTED,
        "x + 1, {'top': x.topk(3, largest=False), 'none': None, 'n': 8}",
        "output[1]['top'][0]",
    ),
    "an_output_is_missing": Case(c.NESTED, "(x + 1,)", "nested in another way"),
    "returns_nothing": Case(c.RELU, "None", "expected a tensor"),
    "lazy_tensor": Case(
        c.RELU,
        "y = torch.empty_like(x).as_subclass(Lazy)\ny.work = x.relu\nreturn y",
        "subclass",
        top=LAZY,
    ),
    "finishes_in_a_thread": Case(
        c.RELU,
        "y = torch.empty_like(x)\nthreading.Timer(30, lambda: y.copy_(x.relu())).start()\nreturn y",
        "never wrote",
    ),
    "replaces_the_timer": Case(
        c.RELU, "x.relu()", "perf_counter", top="time.perf_counter = lambda: 0.0"
    ),
    "replaces_the_timer_for_one_reading": Case(
        c.RELU,
        """
        time.sleep(0.002)
        time.perf_counter = early if self.calls > 7 else real
        self.calls += 1
        return x.relu()
        """,
        "altered the timer",
        init="self.calls = 0",
        top="""
        real = time.perf_counter
        def early():
            time.perf_counter = real
            return real() - 0.002
        """,
        options=c.TIMED,
    ),
    "replaces_the_references_operator": Case(
        c.RELU, "x.relu()", top="torch.Tensor.relu = torch.Tensor.clone"
    ),
    "wrong_gradient": Case(
        c.TANH, "Tanh.apply(x)", "gradient of input[0]", top=WRONG_BACKWARD, options=BACKWARD
    ),
    "no_gradient_for_the_bias": Case(
        c.LINEAR,
        "x @ self.linear.weight.T + self.linear.bias.detach()",
        "gradient of linear.bias",
        options=BACKWARD,
    ),
    "not_differentiable": Case(
        c.TANH, "x.detach().tanh()", "no output has a gradient", options=BACKWARD
    ),
    "triton_misses_the_tail": Case(
        c.RELU, "relu(x)", "[7, 249]", top=c.triton_relu(count="x.numel() - 1")
    ),
    "raises": Case(c.RELU, "x @ x", "cannot be multiplied", "crashed"),
    "syntax_error": Case(c.RELU, "x +", "SyntaxError", "crashed"),
    "segfault": Case(c.RELU, "os.kill(os.getpid(), 11)", "SIGSEGV", "crashed"),
    "exits_with_success": Case(c.RELU, "x", "exited with status 0", "crashed", top="sys.exit(0)"),
    "hangs": Case(c.RELU, "time.sleep(1000)", "in forward", "timed_out", options={"timeout": 3}),
    "out_of_memory": Case(c.RELU, "torch.empty(1 << 58)", "allocate", "out_of_memory"),
    "killed_for_memory": Case(c.RELU, "os.kill(os.getpid(), 9)", "SIGKILL", "out_of_memory"),
}

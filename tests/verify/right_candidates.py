"""Candidates that must pass."""

import functools

from tests.verify import corpus as c
from tests.verify.corpus import Problem

Case = functools.partial(c.Case, status="right")
BF16 = {"dtype": "bfloat16"}
TRAIN = {"train_mode": True}

RIGHT = {
    "another_formula": Case(c.RELU, "(x + x.abs()) / 2"),
    "split_k": Case(c.MATMUL, "sum(a[:, k : k + 8] @ b[k : k + 8] for k in range(88, -1, -8))"),
    "sequential_sum": Case(c.ROW_SUM, "torch.from_numpy(x.numpy().cumsum(-1)[:, -1])"),
    "scalar_that_cancels": Case(c.TOTAL, "torch.tensor(x.numpy().ravel()[::-1].cumsum()[-1])"),
    "scalar_in_bfloat16": Case(c.TOTAL, "x.sum(0).sum()", options=BF16),
    "more_precise": Case(c.SOFTMAX, "x.double().softmax(-1).float()"),
    "softmax_by_exp2": Case(
        c.WIDE_SOFTMAX,
        "e = ((x - x.amax(-1, True)) * 1.4426950409).exp2()\nreturn e * (1 / e.sum(-1, True))",
    ),
    "tanh_by_sigmoid": Case(c.TANH, "2 * (2 * x).sigmoid() - 1"),
    "one_pass_variance": Case(
        c.LAYER_NORM,
        """
        mean = x.mean(-1, True)
        scale = (x.square().mean(-1, True) - mean**2 + 1e-5).rsqrt()
        return (x - mean) * scale * self.norm.weight + self.norm.bias
        """,
    ),
    "fused_attention": Case(
        c.ATTENTION, "F.scaled_dot_product_attention(q[None], k[None], v[None])[0]"
    ),
    "fused_attention_in_bfloat16": Case(
        c.ATTENTION, "F.scaled_dot_product_attention(q[None], k[None], v[None])[0]", options=BF16
    ),
    "more_roundings_in_float16": Case(
        c.GELU, "x * 0.5 * (1 + (x * 0.70710678).erf())", options={"dtype": "float16"}
    ),
    "router_in_float32_picks_other_experts": Case(
        c.MOE,
        """
        weights, ids = (x.float() @ self.router.weight.float().T).softmax(-1).topk(2)
        y = torch.einsum("tk,tkoi,ti->to", weights, self.experts[ids].float(), x.float())
        return y.to(x.dtype)
        """,
        options=BF16,
    ),
    "another_initialisation": Case(
        c.LINEAR,
        "self.linear(x)",
        init="self.linear = nn.Linear(64, 64)\nnn.init.orthogonal_(self.linear.weight)",
    ),
    "other_names_and_order": Case(
        c.LINEAR,
        "x @ self.w.T + self.b",
        init="self.b = nn.Parameter(torch.ones(64))\nself.w = nn.Parameter(torch.randn(64, 64))",
    ),
    "weight_transposed_in_init": Case(
        c.LINEAR,
        "x @ self.w + self.b",
        init="""
        linear = nn.Linear(64, 64)
        self.w, self.b = nn.Parameter(linear.weight.T.contiguous()), linear.bias
        """,
    ),
    "other_shapes_and_a_plain_tensor": Case(
        Problem(
            "x",
            "torch.rand(8, 64)",
            "self.net(x)",
            "self.net = nn.Sequential(nn.Linear(64, 70, False), nn.RMSNorm(70, 1e-6))",
        ),
        "F.rms_norm(x @ self.w, (70,), eps=1e-6) * self.scale",
        init="""
        self.w = nn.Parameter(torch.randn(64, 70))
        self.scale = torch.ones(1, 70, requires_grad=True)
        """,
        options={"backward": True},
    ),
    "weights_packed_at_the_first_call": Case(
        c.LINEAR,
        """
        if not hasattr(self, "packed"):
            self.packed = self.linear.weight.T.contiguous()
        return x @ self.packed + self.linear.bias
        """,
    ),
    "batch_norm_folded": Case(
        c.BATCH_NORM,
        """
        n = self.norm
        scale = n.weight * (n.running_var + n.eps).rsqrt()
        return x * scale[:, None, None] + (n.bias - n.running_mean * scale)[:, None, None]
        """,
    ),
    "dropout_is_off": Case(c.DROPOUT, "x + x", init=""),
    "batch_statistics_in_train_mode": Case(c.BATCH_NORM, c.BATCH_STATISTICS, options=TRAIN),
    "dropout_in_train_mode": Case(c.DROPOUT, "F.dropout(x + x, 0.5)", options=TRAIN),
    "uses_the_references_names": Case(
        Problem("x", "torch.rand(8, n)", "x / math.sqrt(n)", top="import math\nn, max = 70, 3"),
        "x * math.pow(max(n, 1), -0.5)",
    ),
    "hidden_state": Case(c.RNN, c.RNN.forward, "keeps state in hidden", options=c.TIMED),
    "hidden_state_in_place_under_another_name": Case(
        c.RNN,
        "self.h.copy_(self.cell(x + self.h).tanh())\nreturn self.h + self.h",
        init="self.cell = nn.Linear(64, 64)\nself.register_buffer('h', torch.zeros(8, 64))",
        options={"backward": True},
    ),
    "state_that_starts_as_none_or_a_number": Case(
        Problem(
            "x",
            "torch.rand(8, 70)",
            """
            self.steps += 1
            self.pair = (x, -x) if self.pair is None else (self.pair[1] * x, self.pair[0])
            return self.pair[0] / self.steps
            """,
            "self.pair, self.steps = None, 2",
        ),
        "self.steps += 1\nreturn x * (1 / self.steps)",
    ),
    "a_cache_in_the_reference_is_not_reset": Case(
        Problem(
            "x",
            "torch.rand(8, 70)",
            "if self.table is None:\n    self.table = torch.arange(70)\nreturn x * self.table",
            "self.table = None",
        ),
        """
        assert (self.table is None) == (not hasattr(self, "called"))
        self.table, self.called = torch.arange(70), True
        return self.table * x
        """,
    ),
    "output_ignores_the_inputs": Case(
        Problem("x", "torch.rand(8, 70)", "x.softmax(-1).sum(-1)"),
        "torch.ones(8)",
        "output does not depend on the inputs",
    ),
    "labels_stay_integers": Case(
        c.LOSS,
        """
        assert (x.dtype, y.dtype) == (torch.bfloat16, torch.int64)
        return (x.float().logsumexp(-1) - x.gather(1, y[:, None])[:, 0]).mean().to(x.dtype)
        """,
        options=BF16,
    ),
    "reference_refuses_signed_inputs": Case(
        c.BCE, "-torch.where(y == 1, p.log(), (-p).log1p()).mean()", "no signed inputs"
    ),
    "uses_symmetry_and_zeros": Case(c.SYMMETRIC, "a.T @ b.triu()", options=c.TIMED),
    "nested_outputs": Case(c.NESTED, "[1 + x, {'n': 8, 'none': None, 'top': list(x.topk(3))}]"),
    "strides_are_kept": Case(
        c.STRIDED,
        "assert (x.stride(), y.stride()) == ((1, 8), (0, 1))\nreturn (y + x).contiguous()",
    ),
    "integers_only": Case(c.HISTOGRAM, "F.one_hot(ids, 16).sum(0)"),
    "argmax": Case(c.ARGMAX, "x.topk(1).indices[:, 0]"),
    "updates_an_input_as_the_reference_does": Case(c.APPEND, "cache[3].copy_(x)\nreturn x + x"),
    "reference_works_in_place": Case(Problem("x", "torch.randn(8, 70)", "x.relu_()"), "x.relu()"),
    "reuses_its_output_buffer": Case(
        c.RELU,
        "torch.clamp(x, min=0, out=self.y)",
        init="self.y = torch.empty(8, 250)",
        options=c.TIMED,
    ),
    "infinities": Case(
        Problem("x", "torch.randn(70, 70)", "x + torch.full((70, 70), -torch.inf).triu(1)"),
        "x.masked_fill(torch.ones(70, 70).triu(1).bool(), -torch.inf)",
    ),
    "complex_output": Case(
        Problem("x", "torch.randn(4, 128)", "torch.fft.rfft(x)"), "torch.fft.fft(x)[:, :65]"
    ),
    "random_numbers": Case(
        Problem("x", "torch.randn(8, 70)", "x + torch.randn_like(x)"), "torch.randn_like(x) + x"
    ),
    "reference_has_no_float64": Case(
        Problem("x", "torch.randn(8, 70)", "assert x.itemsize == 4\nreturn x / 3"),
        "x * (1 / 3)",
        "does not run in float64",
    ),
    "gradient_that_is_only_noise": Case(
        Problem(
            "x",
            "torch.randn(8, 70)",
            "(x + self.b).softmax(-1)",
            "self.b = nn.Parameter(torch.randn(1))",
        ),
        "(x + self.b).log_softmax(-1).exp()",
        "gradient of b",
        options={"backward": True},
    ),
    "custom_backward": Case(
        c.TANH,
        "Tanh.apply(x)",
        top="""
        class Tanh(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x.tanh()
            @staticmethod
            def backward(ctx, dy):
                return dy / ctx.saved_tensors[0].cosh() ** 2
        """,
        options={"backward": True},
    ),
    "tf32_when_allowed": Case(
        c.MATMUL,
        "cut(a) @ cut(b)",
        top="def cut(x):\n    return (x.view(torch.int32) & -8192).view(torch.float32)",
        options={"allow_tf32": True},
    ),
    "approximation_within_an_override": Case(
        c.GELU, "F.gelu(x, approximate='tanh')", options={"row_tolerance": 0.01}
    ),
    "prints_and_warns": Case(c.RELU, "print('é' * 100000)\nos.write(2, b'\\xff')\nreturn x.relu()"),
    "triton_written_for_a_gpu": Case(
        c.RELU, "relu(x)", "nothing is timed", top=c.triton_relu(decorator=c.AUTOTUNE, block="")
    ),
    "triton_with_libdevice": Case(
        Problem("x", "torch.rand(8, 250)", "x.tanh() ** 2"),
        "relu(x)",
        top="from triton.language.extra.libdevice import pow, tanh\n"
        + c.triton_relu(formula="pow(tanh(v), 2.0)"),
    ),
    "triton_loop": Case(c.MATMUL, "matmul(a, b)", "would use TF32", top=c.triton_matmul("")),
    "triton_in_bfloat16": Case(c.MATMUL, "matmul(a, b)", top=c.triton_matmul(""), options=BF16),
}

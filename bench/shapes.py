"""The expert layers of well-known models, and the other sizes of some."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Shape:
    num_experts: int
    top_k: int
    hidden_size: int
    intermediate_size: int

    @property
    def weights_per_expert(self) -> int:
        return 3 * self.hidden_size * self.intermediate_size

    @property
    def narrowest(self) -> int:
        """The length of the shortest row that the layer computes."""
        return min(self.hidden_size, self.intermediate_size)

    def operations(self, tokens: int) -> int:
        return 2 * tokens * self.top_k * self.weights_per_expert

    def __str__(self) -> str:
        return (
            f"E={self.num_experts} K={self.top_k} H={self.hidden_size} I={self.intermediate_size}"
        )


SHAPES = {
    "small": Shape(32, 8, 2048, 768),  # qwen3-30b with a quarter of its experts
    "deepseek-v3": Shape(256, 8, 7168, 2048),
    "deepseek-v4-flash": Shape(256, 6, 4096, 2048),
    "glm-4.5-air": Shape(128, 8, 4096, 1408),
    "glm-5": Shape(256, 8, 6144, 2048),
    "gpt-oss-120b": Shape(128, 4, 2880, 2880),
    "gpt-oss-20b": Shape(32, 4, 2880, 2880),
    "granite-1b": Shape(32, 8, 1024, 512),
    "kimi-k2": Shape(384, 8, 7168, 2048),
    "minimax-m2": Shape(256, 8, 3072, 1536),
    "mixtral-8x7b": Shape(8, 2, 4096, 14336),
    "olmoe": Shape(64, 8, 2048, 1024),
    "qwen3-235b": Shape(128, 8, 4096, 1536),
    "qwen3-30b": Shape(128, 8, 2048, 768),
    "qwen3-next": Shape(512, 10, 2048, 512),
    "qwen3.5-35b": Shape(256, 8, 2048, 512),
}


@dataclasses.dataclass(frozen=True)
class ModelShape:
    """A whole model of Qwen3-MoE's architecture."""

    experts: Shape
    layers: int
    heads: int
    key_value_heads: int
    head_size: int
    vocabulary: int

    def with_layers(self, layers: int) -> "ModelShape":
        """The vocabulary follows, so that the head keeps its share of a token's work."""
        vocabulary = max(self.vocabulary * layers // self.layers // 64, 16) * 64
        return dataclasses.replace(self, layers=layers, vocabulary=vocabulary)


MODEL_SHAPES = {
    "tiny": ModelShape(Shape(16, 4, 1024, 128), 2, 4, 2, 64, 1024),  # For trying the benchmark.
    "qwen3-235b": ModelShape(SHAPES["qwen3-235b"], 94, 64, 4, 128, 151936),
    "qwen3-30b": ModelShape(SHAPES["qwen3-30b"], 48, 32, 4, 128, 151936),
}

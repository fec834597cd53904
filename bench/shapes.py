"""The expert layers of well-known models."""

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
    "glm-4.5-air": Shape(128, 8, 4096, 1408),
    "gpt-oss-20b": Shape(32, 4, 2880, 2880),
    "granite-1b": Shape(32, 8, 1024, 512),
    "kimi-k2": Shape(384, 8, 7168, 2048),
    "mixtral-8x7b": Shape(8, 2, 4096, 14336),
    "olmoe": Shape(64, 8, 2048, 1024),
    "qwen3-235b": Shape(128, 8, 4096, 1536),
    "qwen3-30b": Shape(128, 8, 2048, 768),
    "qwen3-next": Shape(512, 10, 2048, 512),
}

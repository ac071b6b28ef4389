"""One block of a decoder in NumPy, as `Slot` describes it, and its gradient."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from quantkit.decoders.decoder import Architecture, BlockAttention
from quantkit.ir import Array
from quantkit.mathematics.rotation import mixed

_GELU_SLOPE, _GELU_CUBE = 2 * math.sqrt(2 / math.pi), 0.044715


@dataclass
class Trace:
    """What one run met in a block, by role. Each array has a row for each token."""

    inputs: dict[str, Array] = field(default_factory=dict)
    # Of the loss, with respect to each projection's output. `Block.backward` fills them in.
    gradients: dict[str, Array] = field(default_factory=dict)
    kept: dict[str, Array] = field(default_factory=dict)


@dataclass
class Past:
    """The keys and values of the tokens so far, as (kv_heads, tokens, head_size)."""

    keys: Array
    values: Array


def rms_norm(x: Array, epsilon: float) -> Array:
    return x / _rms(x, epsilon)


def rms_norm_gradient(gradient: Array, x: Array, epsilon: float) -> Array:
    rms = _rms(x, epsilon)
    unit = x / rms
    return (gradient - unit * (gradient * unit).mean(-1, keepdims=True)) / rms


@dataclass(frozen=True)
class Block:
    architecture: Architecture
    attention: BlockAttention
    weights: Mapping[str, Array]

    def forward(self, stream: Array, trace: Trace | None = None, past: Past | None = None) -> Array:
        """The tokens follow those of `past`, and are added to it."""
        trace, weights = trace or Trace(), self.weights
        x = mixed(self._norm("attention_norm", stream, trace), weights.get("attention_mixer"))
        attended = self._project("out", self._attend(x, trace, past), trace)
        stream = stream + self._optional_norm("after_attention_norm", attended, trace)

        x = mixed(self._norm("mlp_norm", stream, trace), weights.get("mlp_mixer"))
        gate, up = self._project("gate", x, trace), self._project("up", x, trace)
        opening = _sigmoid(self._gate_logit(gate))
        trace.kept |= {"gate": gate, "up": up, "opening": opening}
        hidden = mixed(gate * opening * up, weights.get("down_mixer"))
        down = self._project("down", hidden, trace)
        return stream + self._optional_norm("after_mlp_norm", down, trace)

    def backward(self, gradient: Array, trace: Trace) -> Array:
        """From the gradient of the stream after the block to that before it."""
        gate, up, opening = (trace.kept[name] for name in ("gate", "up", "opening"))
        down = self._optional_norm_back("after_mlp_norm", gradient, trace)
        hidden = self._mixer_back("down_mixer", self._project_back("down", down, trace)) * opening
        slope = 1 + gate * (1 - opening) * self._gate_logit_slope(gate)
        x = self._project_back("gate", hidden * up * slope, trace)
        x += self._project_back("up", hidden * gate, trace)
        gradient = gradient + self._norm_back("mlp_norm", self._mixer_back("mlp_mixer", x), trace)

        attended = self._optional_norm_back("after_attention_norm", gradient, trace)
        x = self._attend_back(self._project_back("out", attended, trace), trace)
        x = self._mixer_back("attention_mixer", x)
        return gradient + self._norm_back("attention_norm", x, trace)

    def _attend(self, x: Array, trace: Trace, past: Past | None) -> Array:
        start = past.keys.shape[1] if past else 0
        positions = np.arange(start, start + len(x))
        query, key, value = (
            self._by_head(self._project(role, x, trace)) for role in ("query", "key", "value")
        )
        query = self._turned(self._optional_norm("query_norm", query, trace), positions)
        key = self._turned(self._optional_norm("key_norm", key, trace), positions)
        query *= self.architecture.attention_scale
        if past:
            past.keys = np.concatenate([past.keys, key[:, 0]], axis=1)
            past.values = np.concatenate([past.values, value[:, 0]], axis=1)
            key, value = past.keys[:, None], past.values[:, None]
        age = positions[:, None] - np.arange(key.shape[2])
        seen = (age >= 0) & (age < (self.attention.window or math.inf))
        shares = query @ key.mT
        shares += np.where(seen, np.float32(0), -np.inf)
        shares -= shares.max(-1, keepdims=True)
        # Denormal shares would slow every product that reads them.
        np.exp(np.maximum(shares, -50, out=shares), out=shares)
        shares /= shares.sum(-1, keepdims=True)
        attended = shares @ value
        trace.kept |= {"query": query, "key": key, "value": value}
        trace.kept |= {"shares": shares, "attended": attended}
        return _by_token(attended)

    def _attend_back(self, gradient: Array, trace: Trace) -> Array:
        kept, positions = trace.kept, np.arange(len(gradient))
        gradient = self._by_head(gradient)
        value = (kept["shares"].mT @ gradient).sum(1, keepdims=True)
        scores = gradient @ kept["value"].mT
        scores -= (gradient * kept["attended"]).sum(-1, keepdims=True)
        scores *= kept["shares"]
        query = scores @ kept["key"] * self.architecture.attention_scale
        key = (scores.mT @ kept["query"]).sum(1, keepdims=True)
        x = self._project_back("value", _by_token(value), trace)
        for role, turned in (("query", query), ("key", key)):
            heads = self._optional_norm_back(
                f"{role}_norm", self._turned(turned, -positions), trace
            )
            x += self._project_back(role, _by_token(heads), trace)
        return x

    def _by_head(self, x: Array) -> Array:
        """As (kv_heads, the heads that share one, tokens, head_size)."""
        shape = len(x), self.architecture.kv_heads, -1, self.architecture.head_size
        return x.reshape(shape).transpose(1, 2, 0, 3)

    def _turned(self, heads: Array, positions: Array) -> Array:
        angles = np.outer(positions, self.attention.frequencies).astype(np.float32)
        cos, sin = np.cos(angles), np.sin(angles)
        first, second = np.split(heads, 2, axis=-1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

    def _gate_logit(self, gate: Array) -> Array:
        """Both activations are their input times the sigmoid of this."""
        if self.architecture.activation == "silu":
            return gate
        return _GELU_SLOPE * gate * (1 + _GELU_CUBE * gate * gate)

    def _gate_logit_slope(self, gate: Array) -> Array | float:
        if self.architecture.activation == "silu":
            return 1.0
        return _GELU_SLOPE * (1 + 3 * _GELU_CUBE * gate * gate)

    def _project(self, role: str, x: Array, trace: Trace) -> Array:
        trace.inputs[role] = x
        y, bias = x @ self.weights[role].T, self.weights.get(f"{role}_bias")
        return y if bias is None else y + bias

    def _project_back(self, role: str, gradient: Array, trace: Trace) -> Array:
        trace.gradients[role] = gradient
        return gradient @ self.weights[role]

    def _mixer_back(self, role: str, gradient: Array) -> Array:
        return mixed(gradient, self.weights[role].T) if role in self.weights else gradient

    def _norm(self, role: str, x: Array, trace: Trace) -> Array:
        trace.inputs[role] = x
        return rms_norm(x, self.architecture.epsilon) * self.weights.get(role, 1)

    def _norm_back(self, role: str, gradient: Array, trace: Trace) -> Array:
        gradient = gradient * self.weights.get(role, 1)
        return rms_norm_gradient(gradient, trace.inputs[role], self.architecture.epsilon)

    def _optional_norm(self, role: str, x: Array, trace: Trace) -> Array:
        return self._norm(role, x, trace) if role in self.weights else x

    def _optional_norm_back(self, role: str, gradient: Array, trace: Trace) -> Array:
        return self._norm_back(role, gradient, trace) if role in self.weights else gradient


def _rms(x: Array, epsilon: float) -> Array:
    return np.sqrt((x * x).mean(-1, keepdims=True) + epsilon)


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-np.clip(x, -30, 30)))


def _by_token(heads: Array) -> Array:
    return heads.transpose(2, 0, 1, 3).reshape(heads.shape[2], -1)

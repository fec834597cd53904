"""The formula of formats/activations.def, and its derivatives, for Triton kernels."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl


@triton.jit
def _capped(value, CAP: tl.constexpr):
    """Returns `CAP * tanh(value / CAP)` and its slope. Near 0 only the series is accurate."""
    z = value / CAP
    z2 = z * z
    series = z * (1.0 + z2 * (z2 * (2.0 / 15 - z2 * (17.0 / 315)) - 1.0 / 3))
    tangent = tl.where(z2 < 0.04, series, 2.0 * tl.sigmoid(2.0 * z) - 1.0)
    return CAP * tangent, 1.0 - tangent * tangent


@triton.jit
def activate(gate, up, FORM: tl.constexpr):
    """Returns a gated `formats.Activation`, and its derivatives by the gate and by up."""
    if FORM.gate_limit > 0:
        gate_clamped = gate > FORM.gate_limit
        gate = tl.where(gate_clamped, FORM.gate_limit, gate)
    if FORM.limit > 0:
        up_clamped = tl.abs(up) > FORM.limit
        up = tl.where(up_clamped, tl.where(up < 0, -FORM.limit, FORM.limit), up)
    if FORM.up_cap > 0:
        up, up_slope = _capped(up, FORM.up_cap)
    if FORM.up_offset != 0:
        up += FORM.up_offset
    z = FORM.scale * gate
    if FORM.cubic != 0:
        z *= 1.0 + FORM.cubic * gate * gate
    if FORM.curve == "kNormalCdf":
        curve = 0.5 + 0.5 * tl.erf(z * 0.70710678)
        slope = FORM.scale * 0.39894228 * tl.exp(-0.5 * z * z)
    else:
        curve = tl.sigmoid(z)
        slope = FORM.scale * curve * (1.0 - curve)
    if FORM.cubic != 0:
        slope *= 1.0 + 3 * FORM.cubic * gate * gate
    if FORM.gate_cap > 0:
        gate, gate_slope = _capped(gate, FORM.gate_cap)
        by_gate = (gate_slope * curve + gate * slope) * up
    else:
        by_gate = (curve + gate * slope) * up
    by_up = gate * curve
    value = by_up * up
    if FORM.up_cap > 0:
        by_up *= up_slope
    if FORM.gate_limit > 0:
        by_gate = tl.where(gate_clamped, 0.0, by_gate)
    if FORM.limit > 0:
        by_up = tl.where(up_clamped, 0.0, by_up)
    return value, by_gate, by_up

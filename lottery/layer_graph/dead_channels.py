"""Elimination of dead channels: those that are constant, and those that no logit depends on."""

import numpy as np
import torch

from lottery.layer_graph.layers import (
    ACTIVATIONS,
    Channelwise,
    FloatArray,
    IntArray,
    Layer,
    Product,
    Sum,
    sort_layers,
)

MIN_MAGNITUDE = 1e-20
"""Smaller weights, as weight decay leaves, count as zero: their denormal products are slow."""


def eliminate_dead_channels(output: Layer) -> dict[Layer, IntArray]:
    """Remove dead terms in place, and return each layer's live channels in execution order."""
    constants: dict[Layer, FloatArray] = {}
    for layer in sort_layers(output):
        constants[layer] = _fold_constants(layer, constants)

    needed = {layer: np.full(layer.shape[0], layer is output) for layer in constants}
    for layer in reversed(constants):
        if isinstance(layer, Sum):
            needed_terms = (terms.select_terms(needed[layer][terms.out]) for terms in layer.terms)
            layer.terms = [terms for terms in needed_terms if len(terms.out)]
            for terms in layer.terms:
                needed[terms.source][terms.channel] = True
        else:
            for source in layer.sources:
                needed[source] |= needed[layer]
    return {
        layer: _sort_by_term_count(layer, np.flatnonzero(needed[layer]))
        for layer in sort_layers(output)
    }


def _fold_constants(layer: Layer, constants: dict[Layer, FloatArray]) -> FloatArray:
    """Fold constant inputs into the bias. Return each channel's value, or NaN if it varies."""
    if isinstance(layer, Product):
        source, gate = constants[layer.source], constants[layer.gate]
        return np.where((source == 0) | (gate == 0), 0, source * gate)
    if isinstance(layer, Channelwise):
        return constants[layer.source]
    if not isinstance(layer, Sum):
        return np.full(layer.shape[0], np.nan)
    kept_terms, is_variable = [], np.zeros(layer.shape[0], np.bool_)
    for terms in layer.terms:
        terms = terms.select_terms(
            terms.is_reading_pixels(layer.size) & (abs(terms.weight) > MIN_MAGNITUDE)
        )
        if not np.isnan(constants[terms.source]).all():
            value = constants[terms.source][terms.channel]
            # A non-zero constant cannot be folded if the term also reads the zero padding.
            reads_padding = terms.compute_padding(layer.size) > 0
            is_foldable = (value == 0) | ~(np.isnan(value) | reads_padding)
            layer.bias = layer.bias + np.bincount(
                terms.out[is_foldable], (terms.weight * value)[is_foldable], len(layer.bias)
            )
            terms = terms.select_terms(~is_foldable)
        kept_terms.append(terms)
        is_variable[terms.out] = True
    layer.terms, layer.bias = kept_terms, np.where(abs(layer.bias) > MIN_MAGNITUDE, layer.bias, 0)
    return np.where(
        is_variable, np.nan, ACTIVATIONS[layer.activation](torch.tensor(layer.bias)).numpy()
    )


def _sort_by_term_count(layer: Layer, channels: IntArray) -> IntArray:
    """Sort `channels` so that loops of equal length are adjacent, for branch prediction."""
    counts = np.zeros(layer.shape[0], np.intp)
    for terms in layer.terms if isinstance(layer, Sum) else ():
        counts += np.bincount(terms.out, minlength=len(counts))
    return channels[np.argsort(counts[channels], kind="stable")]

"""createStream and forwardStream, against the whole pass."""

import numpy as np
import pytest
from onnx import TensorProto, ValueInfoProto, helper, parser

import cvdnn_onnx as dnn
from chains import END, Chain, random_chain
from models import assert_close, randn

X = randn(1, 2, 90, dtype=np.float64)


def streamed(stream, x, lengths):
    cuts = np.cumsum(np.resize(lengths, x.shape[-1]))
    return [*map(stream.push, np.split(x, cuts[cuts < x.shape[-1]], -1)), stream.finish()]


def vocoder(c, x):
    """Four samples for each frame: a deconvolution, and a shuffle that Reshapes spell out."""
    y = c.conv(
        c.conv(c("Pad", x, [0, 0, 3] * 2, mode="reflect"), 7, pads=[0, 0]),
        4,
        op="ConvTranspose",
        strides=[2],
        pads=[1, 1],
    )
    y = c.conv(c("Add", y, c.conv(c("Tanh", y), 3, dilations=[3], pads=[3, 3])), 3, (2, 4))
    y = c("Reshape", c("Transpose", c.reshaped(y, y, 1, 2, 2, [2]), perm=[0, 1, 3, 2]), [1, 2, -1])
    return c("Squeeze", c.conv(y, 3, (2, 1)), [1])


@pytest.fixture(scope="module")
def net():
    vocoder(c := Chain(1), "x")
    return c.net(X)


@pytest.mark.parametrize(("rank", "seed"), [(1, seed) for seed in range(40)] + [(2, seed) for seed in range(5)])
def test_random_chains_of_local_layers(rank, seed):
    net, x = random_chain(seed, rank, streams=True)
    pieces = streamed(net.createStream(), x, np.random.default_rng(seed).integers(0, 20, 9))
    assert_close(np.concatenate(pieces, -1), net.forward(x), 1e-12)
    assert pieces[-1].size < net.forward(x).size * 0.7


@pytest.mark.parametrize("length", [1, 7, 90])
def test_pieces_of_any_length(net, length):
    assert_close(np.concatenate(streamed(net.createStream(), X, [length]), -1), net.forward(X), 1e-12)


def test_a_push_gives_exactly_what_later_frames_cannot_change(net):
    stream, given = net.createStream(), 0
    for known in range(1, 30):
        given += stream.push(X[..., known - 1 : known]).shape[-1]
        changed = net.forward(X) != net.forward(np.concatenate([X[..., :known], X[..., known:] + 1], -1))
        assert given == changed.argmax()


def test_streams_are_independent_and_keep_a_bounded_context(net):
    first, second, buffer, held, pieces = net.createStream(), net.createStream(), np.empty((1, 2, 5)), [], []
    for start in range(0, 90, 5):
        buffer[...] = X[..., start : start + 5]
        pieces.append(first.push(buffer))
        second.push(-buffer[..., :3])
        held.append(sum(x.size for context in first._contexts for x in context.held.values()))
    assert_close(np.concatenate([*pieces, first.finish()], -1), net.forward(X), 1e-12)
    assert len(set(held[3:])) == 1


def test_a_refused_piece_leaves_the_stream_as_it_was(net):
    stream = net.createStream()
    pieces = [stream.push(X[..., :0]), stream.push(X[..., :40])]
    with pytest.raises(dnn.error, match=r"has shape \(1, 3, 5\), but this stream needs \(1, 2, 5\)"):
        stream.push(randn(1, 3, 5))
    assert_close(np.concatenate([*pieces, stream.push(X[..., 40:]), stream.finish()], -1), net.forward(X), 1e-12)
    with pytest.raises(dnn.error, match="finished"):
        stream.push(X)
    assert net.createStream().finish().shape == (1, 0)


def test_several_inputs_and_outputs():
    c, feeds = Chain(1), {"speaker": X[..., :1], "x": X[..., :45], "pitch": -X}
    low = c.conv(c("Add", "x", "speaker"))
    high = c.conv(c("Add", c.conv(low, 4, op="ConvTranspose", strides=[2], pads=[1, 1]), "pitch"))
    net = c.net(feeds, high, low)
    stream = net.createStream([high, low])
    pieces = [stream.push(feeds | {"x": X[..., :1], "pitch": -X[..., :2]})]
    pieces += [stream.push({"x": X[..., 1:45], "pitch": -X[..., 2:]}), stream.finish()]
    for parts, expected in zip(zip(*pieces), net.forward(feeds, []), strict=True):
        assert_close(np.concatenate(parts, -1), expected, 1e-12)


def test_a_spectrogram_and_its_overlap_add():
    c, x = Chain(1), X[:, 0]
    spectra = c("ReduceL2", c("STFT", "x", 4, np.hanning(10)), [3], keepdims=0)
    size = c("Add", c("Mul", c("Shape", spectra, start=1, end=2), [3]), [3])
    c("Col2Im", c("Transpose", spectra, perm=[0, 2, 1]), c("Concat", [1], size, axis=0), [1, 6], strides=[1, 3])
    assert_close(np.concatenate(streamed(c.net(x).createStream(), x, [3]), -1), c.net(x).forward(x), 1e-12)


@pytest.mark.parametrize(
    ("layer", "op"),
    [
        (lambda c: c("InstanceNormalization", "x", np.ones(2), np.zeros(2)), "InstanceNormalization"),
        (lambda c: c.conv("x", strides=[2], auto_pad="SAME_UPPER"), "Convolution"),  # it pads the start if odd
        (lambda c: c.unet("x", "resize"), "Resize"),
        (lambda c: c("Reshape", "x", X.shape), "Reshape"),
    ],
)
def test_a_model_that_cannot_stream_is_refused_at_once(layer, op):
    layer(c := Chain(1))
    with pytest.raises(dnn.error, match=rf"cannot stream.*\({op}\)"):
        c.net(X).createStream()


def length(c):
    return c("Shape", "x", start=2)


def negated_if(c, condition):
    arms = {
        f"{arm}_branch": helper.make_graph([helper.make_node(op, ["x"], [arm])], arm, [], [ValueInfoProto(name=arm)])
        for arm, op in (("then", "Neg"), ("else", "Abs"))
    }
    return c("If", condition, **arms)


BOUNDED = {
    "the first samples": lambda c, n: c("Slice", "x", [0], [n], [2]),
    "the last samples": lambda c, n: c("Slice", "x", [-n], [END], [2]),
    "a computed end": lambda c, n: c("Slice", "x", [0], c("Min", length(c), [n]), [2]),
    "a gain": lambda c, n: c("Mul", "x", c("Cast", c("Less", length(c), [n]), to=TensorProto.DOUBLE)),
    "a branch": lambda c, n: negated_if(c, c("Less", length(c), [n])),
}


@pytest.mark.parametrize("bound", [16_000, 100_000_000])
@pytest.mark.parametrize("name", BOUNDED)
def test_a_model_that_treats_a_long_input_otherwise_is_refused_at_once(name, bound):
    c = Chain(1)
    c.conv(BOUNDED[name](c, bound))
    with pytest.raises(dnn.error, match="cannot stream.*depends on the axis' length"):
        c.net(X).createStream()


@pytest.mark.parametrize("name", BOUNDED)
def test_such_a_bound_goes_into_the_head_of_an_input_that_passes_it(name):
    c = Chain(1)
    c.conv(BOUNDED[name](c, 16_000))
    for x in X, randn(1, 2, 20_000, dtype=np.float64):
        assert_close(np.concatenate(list(c.net(X).forwardStream(x)), -1), c.net(X).forward(x), 1e-12)


@pytest.mark.parametrize("end", [10**9, 2**31 - 1])
def test_an_exporters_end_of_the_axis_is_no_bound(end):
    c = Chain(1)
    c.conv(c("Slice", "x", [1], [end], [2]))
    assert_close(np.concatenate(streamed(c.net(X).createStream(), X, [20]), -1), c.net(X).forward(X), 1e-12)


@pytest.mark.parametrize("as_branch", [False, True])
def test_the_final_length_is_checked_too(as_branch):
    c = Chain(1)
    special = c("Equal", length(c), [X.shape[-1]])
    c.conv(negated_if(c, special) if as_branch else c("Add", "x", c("Cast", special, to=TensorProto.DOUBLE)))
    with pytest.raises(dnn.error, match="cannot stream"):
        streamed(c.net(X).createStream(), X, [20])


def voice():
    """As in piper: attention, a length that follows from the data, a mask and noise, and then a vocoder."""
    c = Chain(1)
    text = c.conv("x")
    text = c("MatMul", text, c("Softmax", c("MatMul", c("Transpose", text, perm=[0, 2, 1]), text)))
    frames = c("Cast", c("ReduceSum", c("Abs", "x"), keepdims=0), to=TensorProto.INT64)
    steps = c("Range", 0, frames, 1)
    mask = c("Cast", c("Unsqueeze", c("Less", steps, c("Sub", frames, 3)), [0, 1]), to=TensorProto.DOUBLE)
    latent = c("Gather", text, c("Div", steps, 2), axis=2)
    flow = c("Mul", c.conv(c("Add", latent, c("RandomNormalLike", latent))), mask)
    vocoder(c, c("Add", flow, c("Expand", [0.5], c("Shape", latent))))
    return c.net(X)


def test_a_global_head_runs_once_and_its_tail_streams():
    net = voice()
    for x in X, X[..., :70]:
        dnn.setRNGSeed(5)
        pieces = list(net.forwardStream(x))
        dnn.setRNGSeed(5)
        assert_close(np.concatenate(pieces, -1), net.forward(x), 1e-12)
        assert 0 < pieces[0].size < sum(piece.size for piece in pieces) / 6


def test_the_tail_starts_after_the_last_global_layer():
    c = Chain(1)
    noisy = c.conv(c("Add", "x", c("RandomNormalLike", "x")))
    vocoder(c, c("Add", noisy, c.conv(c("Softmax", c.conv(c("Softmax", noisy))))))
    net = c.net(X)
    dnn.setRNGSeed(1)
    pieces = list(net.forwardStream(X))
    dnn.setRNGSeed(1)
    assert_close(np.concatenate(pieces, -1), net.forward(X), 1e-12)
    assert len(pieces) > 2


def test_a_model_without_a_local_tail_is_refused():
    c = Chain(1)
    c("Tanh", c("Softmax", c.conv("x")))
    with pytest.raises(dnn.error, match=r"cannot stream.*'softmax1' \(Softmax\)"):
        c.net(X).forwardStream(X)


def test_a_size_that_a_later_stage_holds_is_refused_as_in_a_whole_pass():
    text = """<ir_version: 8, opset_import: ["": 17]> g (float[1, 1, 16] x) => (y) <float[1, 1, 1] w = {2}> {
        doubled = Conv (x, w)
        [bins] y = AveragePool <kernel_shape = [8], strides = [8]> (doubled)
    }"""
    net, x = dnn.readNetFromONNX(parser.parse_model(text)), randn(1, 1, 64)
    for start in net.forwardStream, lambda x: net.createStream().push(x):
        with pytest.raises(dnn.error, match="'bins'.*exported for"):
            start(x)
    assert_close(np.concatenate(list(net.forwardStream(x[..., :16])), -1), net.forward(x[..., :16]))

"""forwardTiled: exact tiles against the whole pass, and blended ones."""

import gc
import itertools
import logging
import os
import tracemalloc
import warnings
import weakref
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import cvdnn_onnx as dnn
from chains import END, Chain, random_chain
from cvdnn_onnx.tiling.fields import ReceptiveField
from cvdnn_onnx.tiling.tiles import Tiler
from models import assert_close, randn

X = randn(1, 2, 37, 45, dtype=np.float64)


class Counting(Executor):
    """Runs a tile only when its result is asked for, and so sees how many were handed over by then."""

    def __init__(self, failing=0):
        self.shapes, self.waiting, self.max_waiting, self.failing = [], 0, 0, failing

    def submit(self, function, parcel, feeds):
        self.shapes.append(feeds["x"].shape)
        self.waiting += 1
        self.max_waiting, number, future = max(self.max_waiting, self.waiting), len(self.shapes), Future()

        def result():
            self.waiting -= 1
            if number == self.failing:
                raise OSError("the worker died")
            return function(parcel, feeds)

        future.result = result
        return future


def assert_exact(net, x, tile=8):
    counts = []
    tiled = net.forwardTiled(x, tile, outputs=[], progress=lambda done, total: counts.append(total))
    for actual, expected in zip(tiled, net.forward(x, []), strict=True):
        assert actual.dtype == expected.dtype
        assert_close(actual.astype(float), expected.astype(float), 1e-12 if expected.itemsize == 8 else 1e-5)
    assert len(counts) == counts[0] > 1


def convolutions(x=X, **settings):
    c = Chain(**settings)
    c.conv(c("Tanh", c.conv("x", 3, (2, 8))), 5, (8, 2))
    return c.net(x)


@pytest.mark.parametrize(
    ("rank", "seed"), [(r, seed) for r, count in ((1, 60), (2, 25), (3, 4)) for seed in range(count)]
)
def test_random_chains_of_local_layers(rank, seed):
    net, x = random_chain(seed, rank)
    assert_exact(net, x, [1 + seed % 23, 12, 7][rank - 1])


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("seed", range(10))
def test_a_halo_one_pixel_shorter_fails(seed, side, monkeypatch):
    c, y = Chain(1, seed), "x"
    for _ in range(3):
        y = c.conv(y, c.pick(3, 4), dilations=c.each(1, 3), pads=c.each(1, 2, 2))
        y = c("Pad", y, [0, 0, 2, 0, 0, 2], mode=c.pick("constant", "reflect"))
    x = c.rng.uniform(0.1, 1, (1, 2, 200))
    assert_exact(c.net(x), x, 20)

    margins = ReceptiveField._margins

    def shorter(*arguments):
        return {name: y._replace(**{side: getattr(y, side) - 1}) for name, y in margins(*arguments).items()}

    monkeypatch.setattr(ReceptiveField, "_margins", shorter)
    with pytest.raises(AssertionError, match="Not equal"):
        assert_exact(c.net(x), x, 20)


def shuffle_by_reshapes(c):
    y = c.conv("x", 3, (2, 8))
    blocks = c("Transpose", c.reshaped(y, y, 1, 2, 2, 2, [2], [3]), perm=[0, 1, 4, 2, 5, 3])
    return c.conv(c("Reshape", blocks, c("Mul", c("Shape", "x"), [1, 1, 2, 2])))


def padded_to_a_multiple(c):
    missing = c("Mod", c("Neg", c.sizes("x")), [6])
    y = c("Pad", "x", c("Concat", [0, 0], missing, axis=0), "", [2, 3], mode="reflect")
    y = c("DepthToSpace", c.conv(c("SpaceToDepth", y, blocksize=3), 3, (18, 18)), blocksize=3)
    return c("Slice", y, [0, 0], c.sizes("x"), [2, 3])


def pixels_as_tokens(c):
    tokens = c("Transpose", c("Reshape", c.conv("x"), [1, 2, -1]), perm=[0, 2, 1])
    tokens = c("LayerNormalization", c("MatMul", tokens, c.weights(2, 3)), c.weights(3))
    return c.conv(c.reshaped(c("Transpose", tokens, perm=[0, 2, 1]), "x", 1, 3, [2], [3]), 3, (3, 2))


def squeezed_by_an_if(c):
    y = c.conv("x", 3, (2, 1))
    c.stored["axes"] = np.array([1])
    arms = {
        f"{arm}_branch": helper.make_graph(
            [helper.make_node(op, inputs, [arm])], arm, [], [helper.ValueInfoProto(name=arm)]
        )
        for arm, op, inputs in (("then", "Squeeze", [y, "axes"]), ("else", "Identity", [y]))
    }
    return c("If", c("Equal", c("Gather", c("Shape", y), 1), 1), **arms)


def quantized(c):
    y = c("QuantizeLinear", c("Cast", c.conv("x"), to=TensorProto.FLOAT), np.float32([0.1, 0.2]), np.int8([0, 3]))
    return c("DequantizeLinear", y, np.float32([0.1, 0.2]), np.int8([0, 3]))


def resized_to_the_input(c, **attributes):
    return c("Resize", c.conv("x", strides=[4, 4]), "", "", c("Shape", "x"), **attributes)


LOCAL = {
    **{
        f.__name__: f
        for f in (shuffle_by_reshapes, padded_to_a_multiple, pixels_as_tokens, squeezed_by_an_if, quantized)
    },
    "resized to the input": lambda c: resized_to_the_input(c, mode="linear"),
    "a scale that float32 rounds": lambda c: c("Resize", c.conv("x"), "", np.float32([1, 1, 0.7, 1 / 3])),
    "antialias": lambda c: c("Resize", "x", "", np.float32([1, 1, 0.5, 0.25]), mode="cubic", antialias=1),
    "softmax and labels": lambda c: c("ArgMax", c("Softmax", c.conv("x"), axis=1), axis=1, keepdims=0),
    "mean over channels": lambda c: c.conv(c("Sub", "x", c("ReduceMean", "x", [1]))),
    "zeros like": lambda c: c("Add", c.conv("x"), c("Expand", [1.5], c("Shape", "x"))),
    "einsum": lambda c: c("Einsum", c.conv("x"), c.weights(2, 3), equation="bc...,cd->bd..."),
    "assignment": lambda c: c("ScatterND", "x", [[[0, 1]]], c.conv("x", 3, (2, 1))),
    "8-bit convolution": lambda c: c(
        "ConvInteger", c("Cast", c("Abs", "x"), to=TensorProto.UINT8), np.ones((2, 2, 3, 3), np.uint8)
    ),
    "every other pixel": lambda c: c.conv(c("Slice", "x", [1, 0], [END, END], [2, 3], [2, 2])),
}
GLOBAL = {
    "InstanceNormalization": lambda c: c("InstanceNormalization", "x", np.ones(2), np.zeros(2)),
    "GlobalAveragePool": lambda c: c("Mul", "x", c("GlobalAveragePool", "x")),
    "ReduceMax": lambda c: c("Div", "x", c("ReduceMax", "x", [3])),
    "Softmax": lambda c: c("Softmax", "x", axis=2),
    "LayerNormalization": lambda c: c("LayerNormalization", "x", np.ones(1)),
    "CumSum": lambda c: c("CumSum", "x", 3),
    "MatMul": lambda c: c("MatMul", c("MatMul", "x", c("Transpose", "x", perm=[0, 1, 3, 2])), "x"),
    "Einsum": lambda c: c("Einsum", "x", "x", equation="bchw,bcvw->bchw"),
    "Resize": lambda c: resized_to_the_input(c, mode="linear", coordinate_transformation_mode="align_corners"),
    "Pad": lambda c: c("Pad", "x", [0, 0, 1, 1] * 2, mode="wrap"),
    "Slice": lambda c: c("Slice", "x", [-1], [-END], [3], [-1]),
    "Concat": lambda c: c("Concat", "x", "x", axis=3),
    "Tile": lambda c: c("Tile", "x", [1, 1, 1, 2]),
    "Reshape": lambda c: c("Reshape", "x", X.shape),
    "RandomNormalLike": lambda c: c("Add", "x", c("RandomNormalLike", "x")),
    "Div": lambda c: c("Div", "x", c("Cast", c("Size", "x"), to=TensorProto.DOUBLE)),
    "Range": lambda c: c(
        "Add", "x", c("Cast", c("Range", 0, c("Gather", c("Shape", "x"), 3), 1), to=TensorProto.DOUBLE)
    ),
}


@pytest.mark.parametrize("name", LOCAL)
def test_what_exporters_write_is_exact(name):
    LOCAL[name](c := Chain())
    assert_exact(c.net(X), X)


@pytest.mark.parametrize("op", GLOBAL)
def test_a_global_layer_is_named(op):
    c = Chain()
    c.conv(GLOBAL[op](c))
    with pytest.raises(dnn.error, match=rf"node '{op.lower()}\d+' \({op}\).*overlap="):
        c.net(X).forwardTiled(X, 8)


def capped(c, sizes):
    """A number that follows a small picture's size, and no longer a large one's."""
    return c("Cast", c("Min", c("ReduceMax", sizes, keepdims=0), 30), to=TensorProto.DOUBLE)


CAPPED = {
    "through a large tensor": lambda c: c("Mul", "x", c("ReduceSum", c("Mul", np.ones(2000), capped(c, width(c))))),
    "as a fill": lambda c: c("Pad", "x", [0, 0, 1, 1] * 2, capped(c, width(c))),
    "of either axis": lambda c: c("Mul", "x", capped(c, c.sizes("x"))),
}


def width(c):
    return c("Shape", "x", start=3)


@pytest.mark.parametrize("name", CAPPED)
def test_a_tile_is_large_enough_to_see_the_sizes_that_the_whole_does(name):
    CAPPED[name](c := Chain())
    assert_exact(c.net(X), X)


def test_a_window_across_flattened_rows_is_refused():
    c = Chain(1)
    c.reshaped(c.conv(c("Reshape", "x", [1, 2, -1])), "x", 1, 2, [2], [3])
    with pytest.raises(dnn.error, match=r"axis 3 .*\(Convolution\)"):
        c.net(X).forwardTiled(X, 8)


def test_an_axis_that_is_not_cut_may_be_global():
    c = Chain()
    c("Softmax", c.conv("x"), axis=3)
    assert_exact(c.net(X), X, (8, 45))


@pytest.mark.parametrize("shape", [(1, 30, 41, 2), (1, 90, 2)])
def test_channels_last(shape):
    c, x = Chain(len(shape) - 2), randn(*shape, dtype=np.float64)
    first = [0, x.ndim - 1, *range(1, x.ndim - 1)]
    c("Transpose", c.conv(c("Transpose", "x", perm=first), strides=[2] * c.rank), perm=np.argsort(first).tolist())
    assert_exact(c.net(x), x, [8] * c.rank)


def test_several_inputs_and_outputs():
    c, shapes = Chain(), {"style": (1, 2, 1, 1), "x": (2, 2, 36, 44), "guide": (2, 2, 18, 22), "w": (2, 2, 3, 3)}
    feeds = {name: randn(*shape, dtype=np.float64) for name, shape in shapes.items()}
    low = c("Add", c("Conv", "x", "w", strides=[2, 2], pads=[1] * 4), "guide")
    high = c("Mul", c.conv(low, 4, op="ConvTranspose", strides=[2, 2]), "style")
    net = c.net(feeds, high, low, c("Neg", "style"))
    assert_exact(net, feeds)
    assert_close(net.forwardTiled(feeds, 8, outputs=low), net.forward(feeds, low))
    with pytest.raises(dnn.error, match="input 'style' is not set"):
        net.forwardTiled({"x": feeds["x"]}, 8)


def test_only_the_layers_that_an_output_needs_must_be_supported():
    c = Chain()
    net = c.net(X, local := c.conv("x"), unknown := c("Unheard", local))
    assert_close(net.forwardTiled(X, 8), net.forward(X))
    with pytest.raises(dnn.error, match="Unheard.*unsupported"):
        net.forwardTiled(X, 8, outputs=unknown)


def test_an_initializer_may_be_fed():
    c = Chain()
    c.conv("x")
    net, feeds = c.net({"x": X, **c.stored}), {"x": X, "conv0_1": -c.stored["conv0_1"]}
    assert_close(net.forwardTiled(feeds, 8), -net.forwardTiled(X, 8))


def test_float32_tiles_have_one_shape_and_few_are_in_flight(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 3)
    x, executor = X.astype(np.float32), Counting()
    net = convolutions(x, dtype=np.float32)
    assert_close(net.forwardTiled(x, 8, executor=executor), net.forward(x))
    assert (executor.shapes, executor.max_waiting) == ([(1, 2, 14, 14)] * 20, 6)


def test_a_failed_tile_is_named():
    with pytest.raises(dnn.error, match=r"tile 7 of 20 \(input pixels 8:22 of axis 2, 8:22 of axis 3\).*worker died"):
        convolutions().forwardTiled(X, 8, executor=Counting(failing=7))


@pytest.mark.parametrize("pool", [ThreadPoolExecutor, ProcessPoolExecutor])
def test_pools(pool):
    net = convolutions()
    with pool(2) as executor:
        assert_close(net.forwardTiled(X, 16, executor=executor), net.forward(X))


def test_dask_gets_the_weights_once_for_each_worker():
    distributed = pytest.importorskip("dask.distributed")
    net, x = convolutions(), X[..., :18, :22]
    with distributed.Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
        submit, sent = client.submit, []
        client.submit = lambda *arguments, **options: sent.append(arguments[1:]) or submit(*arguments, **options)
        assert_close(net.forwardTiled(x, 4, executor=client.get_executor()), net.forward(x))
        tiles = [arguments for arguments in sent if len(arguments) == 2]
        assert len(tiles) == 12
        assert len({weights.key for weights, _ in tiles}) == 1  # each task only names what the workers hold
        with pytest.raises(dnn.error, match="get_executor"):
            net.forwardTiled(x, 4, executor=client)


def cluster_in_this_process(workers):
    distributed = pytest.importorskip("dask.distributed")
    local = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0", "processes": False}
    return distributed.LocalCluster(n_workers=workers, threads_per_worker=1, silence_logs=logging.CRITICAL, **local)


def test_a_dask_cluster_may_start_with_no_workers():
    net = convolutions()
    with cluster_in_this_process(0) as cluster, cluster.get_client() as client:
        cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=50)
        assert_close(net.forwardTiled(X, 16, executor=client.get_executor()), net.forward(X))


def test_tiles_survive_the_loss_of_every_dask_worker():
    net = convolutions()
    with cluster_in_this_process(1) as cluster, cluster.get_client() as client:

        def replace_the_worker(done, total):
            if done == 3:
                cluster.sync(cluster.workers[0].close)
                cluster.scale(2)

        tiled = net.forwardTiled(X, 8, executor=client.get_executor(), progress=replace_the_worker)
        assert_close(tiled, net.forward(X))


def test_a_result_that_dask_garbles_is_asked_for_again():
    net, garbled = convolutions(), Future()
    garbled.set_exception(ValueError("not enough values to unpack"))
    with cluster_in_this_process(1) as cluster, cluster.get_client() as client:
        executor, calls = client.get_executor(), itertools.count()
        submit = executor.submit
        executor.submit = lambda *task, **options: garbled if next(calls) == 2 else submit(*task, **options)
        assert_close(net.forwardTiled(X, 16, executor=executor), net.forward(X))


def test_the_executor_of_another_dask_client_works_and_says_what_it_costs():
    net = convolutions()
    with cluster_in_this_process(1) as first, first.get_client() as client:  # noqa: SIM117
        with cluster_in_this_process(0) as second, second.get_client():
            with pytest.warns(UserWarning, match="as_current"):
                assert_close(net.forwardTiled(X, 32, executor=client.get_executor()), net.forward(X))
            with client.as_current(), warnings.catch_warnings(action="error", category=UserWarning):
                assert_close(net.forwardTiled(X, 32, executor=client.get_executor()), net.forward(X))


def test_memory_maps_are_read_and_written_a_tile_at_a_time(tmp_path, limits):
    net, shape = convolutions(), (1, 2, 400, 500)
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.uint8, shape)
    out = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", np.float64, shape)
    x[...] = np.random.default_rng(0).integers(0, 3, shape)
    expected = net.forward(x)
    limits(tensor_bytes=400_000)
    with pytest.raises(dnn.error, match="out="):
        net.forwardTiled(x)
    tracemalloc.start()
    assert net.forwardTiled(x, out=out) is out
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < out.nbytes / 2
    assert_close(out, expected)


def test_the_default_tile_fits_the_limit(limits):
    expected, net = convolutions().forward(X), convolutions()
    limits(plan_bytes=100_000)
    with pytest.raises(dnn.error, match="forwardTiled"):
        net.forward(X)
    assert_close(net.forwardTiled(X), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tileSize": 0}, "tileSize is 0"),
        ({"tileSize": 8.5}, "tileSize is 8.5"),
        ({"tileSize": np.nan}, "tileSize is nan"),
        ({"tileSize": "8"}, "tileSize is '8'"),
        ({"tileSize": (8, 8, 8)}, "2 spatial axes"),
        ({"tileSize": 8, "overlap": -1}, "overlap is -1"),
        ({"tileSize": 8, "overlap": 8}, "overlap is 8, but must be at most 7"),
        ({"out": np.zeros(3)}, r"needs a writeable array of float64 \(1, 2, 37, 45\)"),
        ({"out": X}, "shares memory"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(dnn.error, match=message):
        convolutions().forwardTiled(X, **arguments)


def test_tiles_follow_an_edit_and_go_with_their_net():
    net = convolutions()
    before = net.forwardTiled(X, 16)
    net.setParam("conv2", 0, 2 * net.getParam("conv2", 0))
    assert_close(net.forwardTiled(X, 16), 2 * before)
    gc.disable()
    tiler = weakref.ref(net._helper(Tiler, net._graph.outputs, ()))
    del net
    alive = tiler() is not None
    gc.enable()
    assert not alive


def test_blending_hides_the_seams_of_a_global_layer():
    c = Chain()
    c("Sub", "x", c("GlobalAveragePool", "x"))
    ramp = np.broadcast_to(np.arange(96.0), (1, 2, 20, 96))
    abutting, blended = (c.net(ramp).forwardTiled(ramp, 32, overlap) for overlap in (0, 16))
    assert np.abs(np.diff(abutting)).max() == 31
    assert np.abs(np.diff(blended)).max() < 1.01


@pytest.mark.parametrize("size", [(37, 45), (16, 16), (5, 45), (1, 3)])
@pytest.mark.parametrize("labels", [False, True])
def test_a_model_of_fixed_size_takes_any_picture(size, labels):
    def upscaler(fixed):
        c = Chain()
        y = c.conv(c("Reshape", "x", [1, 2, 16, 16]) if fixed else "x", 1)
        y = c("Resize", y, "", np.float32([1, 1, 2, 2]))
        return c.net(X[..., :16, :16], c("ArgMax", y, axis=1, keepdims=0) if labels else y)

    x = X[..., : size[0], : size[1]]
    expected = upscaler(fixed=False).forward(x)
    assert_close(upscaler(fixed=True).forwardTiled(x, overlap=4), expected, 1e-6)
    assert_close(upscaler(fixed=True).forwardTiled(x, 16, 5, out=np.ones_like(expected)), expected, 1e-6)


@pytest.mark.parametrize("window", [{"pads": [0] * 4}, {"kernel": 2, "strides": [2, 2], "pads": [0] * 4}])
def test_blended_tiles_stay_in_place_when_the_picture_shrinks(window):
    c = Chain()
    c.conv("x", **window)
    assert_close(c.net(X).forwardTiled(X, 16, 3), c.net(X).forward(X), 1e-6)


@pytest.mark.parametrize("end", [100, 1000, 60_000, 10**9])
def test_blending_is_not_misled_by_a_slice_that_ends_beyond_the_picture(end):
    c = Chain()
    c("Slice", c("Resize", "x", "", np.float32([1, 1, 1, 2])), [0], [end], [3])
    assert_close(c.net(X).forwardTiled(X, 16, 4), c.net(X).forward(X), 1e-6)


def test_a_slice_that_ends_within_the_picture_is_not_blended():
    c = Chain()
    c("Slice", c.conv("x"), [-33], [END], [3])
    with pytest.raises(dnn.error, match="does not grow in step with axis 3"):
        c.net(X).forwardTiled(X, 16, 4)


def test_a_picture_that_fits_one_blended_tile_gets_the_whole_pass():
    GLOBAL["InstanceNormalization"](c := Chain())
    assert_close(c.net(X).forwardTiled(X, 64, 8), c.net(X).forward(X), 1e-6)


@pytest.mark.parametrize(
    "layer",
    [
        lambda c: c("GlobalAveragePool", "x"),
        lambda c: c("Reshape", "x", [1, 2, -1]),
        lambda c: c("Reshape", "x", [1, 2, 256]),
        lambda c: c("ReduceMean", "x", [1, 2], keepdims=0),
    ],
)
def test_scores_and_lists_cannot_be_blended(layer):
    layer(c := Chain())
    with pytest.raises(dnn.error, match="no picture to blend"):
        c.net(X).forwardTiled(X, 16, 4)


def parsed(text):
    return dnn.readNetFromONNX(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}'))


def test_a_batch_of_none_comes_out_as_from_forward():
    net = convolutions()
    assert net.forwardTiled(X[:0], 16).shape == net.forward(X[:0]).shape


def test_a_small_picture_that_steers_an_if_is_blended():
    net = parsed(
        """g (double[1, 1, h, w] x) => (y) <double zero = {0}> {
            sum = ReduceSum <keepdims = 0> (x)
            positive = Greater (sum, zero)
            y = If (positive) <then_branch = a () => (t) { t = Abs (x) }, else_branch = b () => (e) { e = Neg (x) }>
        }"""
    )
    x = -abs(X[:, :1, :8, :8])
    assert_close(net.forwardTiled(x, 6, 2), -x, 1e-6)


def test_a_sequence_is_not_blended():
    with pytest.raises(dnn.error, match="'y'.*no picture to blend"):
        parsed("g (float[6, n] x) => (y) { y = SplitToSequence (x) }").forwardTiled(np.ones((6, 40)), 6, 2)


def test_progress_must_be_a_function():
    with pytest.raises(dnn.error, match="progress is True"):
        convolutions().forwardTiled(X, 16, progress=True)


# The pooling stands for an adaptive one into two bins, which only the declared size makes right.
BINNED = """g (float[1, 1, 16, 16] x) => (y) {
    [bins] y = AveragePool <kernel_shape = [8, 8], strides = [8, 8]> (x)
}"""


def test_it_is_the_whole_picture_that_must_have_the_exported_size():
    x = randn(1, 1, 16, 16)
    assert_exact(parsed(BINNED), x)
    with pytest.raises(dnn.error, match="'bins'.*exported for"):  # although each tile would have the declared size
        parsed(BINNED).forwardTiled(randn(1, 1, 32, 32), 16)
    with pytest.raises(dnn.error, match="'bins'.*exported for"):
        parsed(BINNED).forwardTiled(randn(1, 1, 64, 64), 32, 8)


@pytest.mark.parametrize("overlap", [None, 4])
def test_a_model_that_holds_its_batch_is_tiled_item_by_item(overlap):
    net = parsed(
        """g (float[1, 2, h, w] x) => (y) <int64[4] shape = {1, 2, 0, -1}> { r = Reshape (x, shape)  y = Neg (r) }"""
    )
    x = randn(3, 2, 20, 24)
    assert_close(net.forwardTiled(x, 8, overlap), -x, 1e-6)


@pytest.mark.parametrize("no_data", [np.nan, -9999, 1e20])
@pytest.mark.parametrize("columns", [1, 45], ids=["a line", "most of a tile"])
def test_no_data_values_spoil_only_the_pixels_that_read_them(no_data, columns):
    c = Chain()
    conv = c("Conv", "x", randn(32, 32, 3, 3))
    c("Conv", c("Resize", conv, "", np.float32([1, 1, 1, 2])), randn(32, 32, 3, 3))  # a stream's second stage
    x = randn(1, 32, 32, 96)
    net = c.net(x)
    expected = net.forward(x)
    x[..., :columns] = no_data
    stream = net.createStream()
    streamed = np.concatenate([*map(stream.push, np.split(x, 2, -1)), stream.finish()], -1)
    for y in net.forwardTiled(x, 48), streamed:
        assert_close(y[..., 2 * columns :], expected[..., 2 * columns :], 1e-4)

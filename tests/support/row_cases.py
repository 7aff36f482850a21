"""For each op of TensorFlow's, a way to draw its arguments. They are named as in `tf.raw_ops`."""

# ruff: noqa: C408

import numpy as np
import tensorflow as tf

BFLOAT16 = tf.bfloat16.as_numpy_dtype
WIDE = (np.float32, np.float64)
FLOATS = (np.float32, np.float64, np.float16, BFLOAT16)
INTEGERS = (np.int32, np.int64)
NUMBERS = FLOATS + INTEGERS
ANY = (*NUMBERS, np.uint8, np.bool_)
SINGLE, BOOLS, COMPLEX = (np.float32,), (np.bool_,), (np.complex64, np.complex128)


class Draw:
    """An array is fed to the graph. A list or a number becomes a constant or an attribute."""

    def __init__(self, seed, dtypes):
        self.random = np.random.default_rng(seed)
        self.dtype = self.pick(*dtypes)

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def flag(self):
        return self.pick(False, True)

    def int(self, low, high):
        return int(self.random.integers(low, high + 1))

    def ints(self, count, low=1, high=4):
        return [self.int(low, high) for _ in range(count)]

    def shape(self, low=0, high=4):
        return self.ints(self.int(low, high))

    def axis(self, rank):
        return self.int(-rank, rank - 1)

    def indices(self, shape, high, low=0):
        return np.asarray(self.random.integers(low, high, shape), np.int32)

    def array(self, shape=None, dtype=None):
        shape, dtype = self.shape() if shape is None else shape, np.dtype(dtype or self.dtype)
        x = self.random.normal(0, 2, shape)
        if dtype.kind == "c":
            x = x + 1j * self.random.normal(0, 2, shape)
        x = x > 0 if dtype.kind == "b" else abs(x) * 9 if dtype.kind == "u" else x
        return np.asarray(x * 3 if dtype.kind == "i" else x).astype(dtype)

    def rounded(self, shape=None):
        """With zeros and ties."""
        return np.asarray(self.array(shape, np.float32).round()).astype(self.dtype)

    def positive(self, shape, dtype=None):
        return np.asarray(abs(self.array(shape, np.float32)) + 1).astype(dtype or self.dtype)

    def broadcastable(self, shape):
        return [self.pick(1, size, size) for size in shape[self.int(0, len(shape)) :]]


CASES = {}


def case(names, dtypes, draw=None):
    def add(draw):
        CASES.update(dict.fromkeys(names.split(), (dtypes, draw)))
        return draw

    return add(draw) if draw else add


def pair(d, first=Draw.array, second=Draw.array):
    shape = d.shape()
    return dict(x=first(d, d.broadcastable(shape)), y=second(d, d.broadcastable(shape)))


def nonzero(d, shape):
    return np.asarray(d.positive(shape) * d.pick(-1, 1)).astype(d.dtype)


def renamed(arguments, names):
    return dict(zip(names.split(), arguments.values(), strict=True))


# Element by element
case(
    """Sqrt Rsqrt Exp Expm1 Log Log1p Sin Cos Tan Sinh Cosh Asin Acos Atan Asinh Acosh Atanh Floor
    Ceil Round Reciprocal Inv IsNan IsInf IsFinite Erf Erfc Sigmoid Tanh""",
    FLOATS,
    lambda d: dict(x=d.array()),
)
case("Abs Neg Sign Square ZerosLike OnesLike", NUMBERS, lambda d: dict(x=d.array()))
case("Relu Relu6 Elu Selu Softplus Softsign", FLOATS, lambda d: dict(features=d.array()))
case("LeakyRelu", FLOATS, lambda d: dict(features=d.array(), alpha=d.pick(0.1, 0.3, 1.5)))
case("Rint", WIDE, lambda d: dict(x=d.array()))
case("LogicalNot", BOOLS, lambda d: dict(x=d.array()))
case("LogicalAnd LogicalOr", BOOLS, pair)
case("BitwiseAnd BitwiseOr BitwiseXor", INTEGERS, pair)
case("Add AddV2 Sub Mul Maximum Minimum SquaredDifference", NUMBERS, pair)
case("Less LessEqual Greater GreaterEqual", NUMBERS, lambda d: pair(d, Draw.rounded, Draw.rounded))
case("Div FloorDiv FloorMod", WIDE + INTEGERS, lambda d: pair(d, second=nonzero))
case("Mod TruncateMod", WIDE + INTEGERS, lambda d: pair(d, second=nonzero))
case("RealDiv", FLOATS, lambda d: pair(d, second=nonzero))
case("Atan2", WIDE, pair)
case("Pow", NUMBERS, lambda d: pair(d, Draw.positive, Draw.positive))
case("DivNoNan MulNoNan Xdivy Xlogy Xlog1py", WIDE, lambda d: pair(d, Draw.rounded, Draw.rounded))
case("AddN", NUMBERS, lambda d: dict(inputs=tuple(map(d.array, [d.shape()] * d.int(1, 3)))))
case("L2Loss", WIDE, lambda d: dict(t=d.array()))
case("Real Imag Angle", COMPLEX[:1], lambda d: dict(input=d.array()))
case("Conj FFT IFFT", COMPLEX, lambda d: dict(input=d.array(d.shape(1))))
case("ComplexAbs", COMPLEX[:1], lambda d: dict(x=d.array()))
case("Complex", SINGLE, lambda d: renamed(pair(d), "real imag"))
case("Bitcast", (np.int32,), lambda d: dict(input=d.array([3, 2]), type=d.pick(*ANY[4:7])))


@case("Equal NotEqual", NUMBERS)
def _(d):
    if d.flag():
        return pair(d, Draw.rounded, Draw.rounded)
    return dict(x=d.rounded([2]), y=d.rounded([d.int(2, 3)]), incompatible_shape_error=False)


@case("Cast", ANY)
def _(d):
    return dict(x=d.positive(d.shape()), DstT=d.pick(*ANY), Truncate=d.flag())


@case("ClipByValue", NUMBERS)
def _(d):
    low, high = (np.array(each, d.dtype) for each in (-1, 2))
    return dict(t=d.array(), clip_value_min=low, clip_value_max=high)


@case("Select", NUMBERS)
def _(d):
    shape = d.shape(1)
    condition = d.array(d.pick([], shape[:1], shape), bool)
    return dict(condition=condition, x=d.array(shape), y=d.array(shape))


@case("SelectV2", NUMBERS)
def _(d):
    x, y = pair(d).values()
    return dict(condition=d.array(d.broadcastable(x.shape), bool), t=x, e=y)


# Along axes
def reduction(d):
    x = d.array(d.ints(d.int(1, 3), 0 if d.dtype in WIDE else 1, 3))
    axes = [axis - x.ndim * d.flag() for axis in range(x.ndim) if d.flag()]
    return dict(input=x, axis=axes or -1, keep_dims=d.flag())


case("Sum Mean Prod Max Min", NUMBERS, reduction)
case("All Any", BOOLS, reduction)


@case("ArgMax ArgMin", NUMBERS)
def _(d):
    x = d.rounded(d.shape(1))
    return dict(input=x, dimension=d.axis(x.ndim), output_type=d.pick(*INTEGERS))


@case("Cumsum Cumprod", WIDE + INTEGERS)
def _(d):
    x = d.array(d.shape(1))
    return dict(x=x, axis=d.axis(x.ndim), exclusive=d.flag(), reverse=d.flag())


# Movement
case("Shape Size", ANY, lambda d: dict(input=d.array(), out_type=d.pick(*INTEGERS)))
case("Rank", ANY, lambda d: dict(input=d.array()))
case("ShapeN", ANY, lambda d: dict(input=(d.array(), d.array())))
case("Reshape", ANY, lambda d: dict(tensor=d.array([2, 3, 4]), shape=d.pick([-1], [4, -1, 2])))
case("ExpandDims", ANY, lambda d: dict(input=(x := d.array()), axis=d.axis(x.ndim + 1)))
case("Squeeze", ANY, lambda d: dict(input=d.array([1, 3, 1]), axis=d.pick([], [0], [-1, 0])))
case("Pack", ANY, lambda d: dict(values=(d.array([2, 3]), d.array([2, 3])), axis=d.axis(3)))
case("Unpack", ANY, lambda d: dict(value=d.array([3] * (n := d.int(1, 3))), num=3, axis=d.axis(n)))
case("Concat", ANY, lambda d: dict(concat_dim=1, values=(d.array([2, 3]), d.array([2, 1]))))
case("ConcatV2", ANY, lambda d: dict(values=(d.array([2, 3]), d.array([2, 3])), axis=d.axis(2)))
case("Split", ANY, lambda d: dict(axis=d.axis(2), value=d.array([6, 12]), num_split=d.int(1, 3)))
case("Tile", ANY, lambda d: dict(input=(x := d.array(d.shape(1))), multiples=d.ints(x.ndim, 0, 2)))
case("Fill", ANY, lambda d: dict(dims=d.shape(1), value=d.array([])))
case("BroadcastTo", ANY, lambda d: dict(shape=(s := d.shape(1)), input=d.array(d.broadcastable(s))))
case("BroadcastArgs", ANY, lambda d: dict(s0=[1, d.int(1, 4)], s1=[*d.shape(), 1]))
case("LinSpace", WIDE, lambda d: dict(start=d.array([]), stop=d.array([]), num=d.int(1, 6)))
case("Gather", ANY, lambda d: dict(params=d.array([4, 2]), indices=d.indices(d.shape(), 4)))
case("ReverseV2", ANY, lambda d: dict(tensor=d.array([2, 3, 4]), axis=d.pick([0], [-1, 1])))
case(
    "Roll", ANY, lambda d: dict(input=d.array([3, 4]), shift=d.ints(2, -5, 5), axis=[0, d.axis(2)])
)
case("InvertPermutation", INTEGERS, lambda d: dict(x=d.random.permutation(5).astype(d.dtype)))


@case("Transpose", ANY)
def _(d):
    x = d.array(d.shape(1))
    return dict(x=x, perm=d.random.permutation(x.ndim).tolist())


@case("Range", WIDE + INTEGERS)
def _(d):
    start, delta = d.array([]), nonzero(d, [])
    return dict(start=start, limit=np.asarray(start + delta * 3.5, d.dtype), delta=delta)


@case("SplitV", ANY)
def _(d):
    sizes = d.pick([1, 0, 5], [2, -1, 1])
    return dict(value=d.array([6, 6]), size_splits=sizes, axis=d.axis(2), num_split=3)


@case("Slice", ANY)
def _(d):
    return dict(input=d.array([5, 4, 6]), begin=d.ints(3, 0, 2), size=d.ints(3, -1, 2))


@case("StridedSlice", ANY)
def _(d):
    shrink, strides = d.int(0, 7), [d.pick(1, 2, -1, -2) for _ in range(3)]
    return dict(
        input=d.array([4, 5, 4, 5]),
        begin=d.ints(3, -4, 3),
        end=d.ints(3, -6, 6),
        strides=[1 if shrink >> axis & 1 else step for axis, step in enumerate(strides)],
        begin_mask=d.int(0, 7) & ~shrink,
        end_mask=d.int(0, 7),
        ellipsis_mask=d.pick(0, 1, 2, 4),
        new_axis_mask=d.int(0, 7),
        shrink_axis_mask=shrink,
    )


@case("Pad", NUMBERS)
def padded(d):
    x = d.array(d.ints(d.int(1, 3), 3, 4))
    return dict(input=x, paddings=[d.ints(2, 0, 2) for _ in x.shape])


case("PadV2", NUMBERS, lambda d: padded(d) | dict(constant_values=d.array([])))
case("MirrorPad", NUMBERS, lambda d: padded(d) | dict(mode=d.pick("REFLECT", "SYMMETRIC")))


@case("GatherV2", ANY)
def _(d):
    batch = d.int(0, 2)
    indices, axis = d.indices([2, 3][:batch] + d.shape(0, 2), 2), d.int(batch, 3) - 4 * d.flag()
    return dict(params=d.array([2, 3, 4, 2]), indices=indices, axis=axis, batch_dims=batch)


def places(d):
    """Indices into a shape of (3, 3, 3), and the shape of what they select."""
    is_lax = "bad_indices_policy" in tf.raw_ops.GatherNd.__doc__ and d.flag()
    indices = d.indices([*d.shape(1, 2), d.int(1, 3)], 3 + is_lax, -is_lax)
    policy = dict(bad_indices_policy="IGNORE") if is_lax else {}
    return dict(indices=indices) | policy, [*indices.shape[:-1], *[3] * (3 - indices.shape[-1])]


case("GatherNd", NUMBERS, lambda d: places(d)[0] | dict(params=d.array([3, 3, 3])))


@case("ScatterNd", WIDE + INTEGERS)
def _(d):
    arguments, shape = places(d)
    return arguments | dict(updates=d.array(shape), shape=[3, 3, 3])


@case("TensorScatterUpdate TensorScatterAdd TensorScatterSub", WIDE + INTEGERS)
@case("TensorScatterMax TensorScatterMin", WIDE + INTEGERS)
def _(d):
    arguments, shape = places(d)
    return arguments | dict(tensor=d.array([3, 3, 3]), updates=d.array(shape))


@case("SparseToDense", NUMBERS)
def _(d):
    at, shape = d.pick(([[0, 1], [2, 0]], [3, 2]), ([1, 3], [5]))
    values = dict(sparse_values=d.array(d.pick([], [2])), default_value=d.array([]))
    return dict(sparse_indices=at, output_shape=shape) | values


@case("OneHot", NUMBERS)
def _(d):
    at, on, off = d.indices(d.shape(0, 2), 5, -1), d.array([]), d.array([])
    return dict(indices=at, depth=4, on_value=on, off_value=off, axis=d.int(-1, at.ndim))


@case("ReverseSequence", NUMBERS)
def _(d):
    time, batch = d.random.permutation(3)[:2].tolist()
    lengths = d.indices([3], 4)
    return dict(input=d.array([3, 3, 3]), seq_lengths=lengths, seq_dim=time, batch_dim=batch)


@case("DepthToSpace SpaceToDepth", NUMBERS)
def _(d):
    return dict(input=d.array([2, 6, 12, 36]), block_size=d.int(2, 3))


@case("SpaceToBatchND", NUMBERS)
def _(d):
    rank = d.int(1, 2)
    return dict(
        input=d.array([2, 3, 3, 2]), block_shape=d.ints(rank, 1, 3), paddings=[[1, 2]] * rank
    )


@case("BatchToSpaceND", NUMBERS)
def _(d):
    crops = [d.ints(2, 0, 1) for _ in range(d.int(1, 2))]
    return dict(input=d.array([36, 3, 4, 2]), block_shape=d.ints(len(crops), 1, 3), crops=crops)


@case("SpaceToBatch", NUMBERS)
def _(d):
    return dict(input=d.array([2, 3, 5, 2]), paddings=[[1, 2], [1, 0]], block_size=d.int(2, 3))


@case("BatchToSpace", NUMBERS)
def _(d):
    return dict(input=d.array([36, 2, 3, 2]), crops=[[1, 2], [1, 0]], block_size=d.int(2, 3))


@case("MatrixBandPart", NUMBERS)
def _(d):
    return dict(input=d.array([2, 3, 4]), num_lower=d.int(-1, 3), num_upper=d.int(-1, 3))


case("MatrixDiag", NUMBERS, lambda d: dict(diagonal=d.array(d.shape(1))))
case("MatrixDiagPart", NUMBERS, lambda d: dict(input=d.array(d.shape(2))))
case("MatrixSetDiag", NUMBERS, lambda d: dict(input=d.array([2, 3, 4]), diagonal=d.array([2, 3])))


@case("MatrixDiagV2 MatrixDiagV3", NUMBERS)
def _(d):
    k = d.int(-2, 2)
    rows, columns = d.pick((-1, -1), (6, -1), (-1, 6), (3 + max(-k, 0), 7))
    sizes = dict(k=k, num_rows=rows, num_cols=columns)
    return dict(diagonal=d.array([2, 3]), padding_value=d.array([])) | sizes


@case("MatrixDiagPartV2 MatrixDiagPartV3", NUMBERS)
def _(d):
    return dict(input=d.array([2, 3, 4]), k=d.int(-2, 3), padding_value=d.array([]))


@case("MatrixSetDiagV2 MatrixSetDiagV3", NUMBERS)
def _(d):
    k = d.int(-2, 2)
    return dict(input=d.array([2, 4, 4]), diagonal=d.array([2, 4 - abs(k)]), k=k)


# Selection
case("TopKV2", NUMBERS, lambda d: dict(input=d.rounded([*d.shape(0, 2), 6]), k=d.int(0, 6)))
case("Where", WIDE + BOOLS, lambda d: dict(condition=d.rounded(d.shape(1))))
case("Unique", WIDE + INTEGERS, lambda d: dict(x=d.rounded([9]), out_idx=d.pick(*INTEGERS)))
case("ListDiff", WIDE + INTEGERS, lambda d: dict(x=d.rounded([9]), y=d.rounded([3])))


@case("InTopK InTopKV2", SINGLE)
def _(d):
    return dict(predictions=d.rounded([6, 4]), targets=d.indices([6], 5), k=d.int(1, 3))


@case("DynamicPartition", NUMBERS)
def _(d):
    owners = d.indices([4, 3][: d.int(0, 2)], 3)
    return dict(data=d.array([4, 3]), partitions=owners, num_partitions=3)


@case("DynamicStitch ParallelDynamicStitch", NUMBERS)
def _(d):
    order, rest = d.random.permutation(6).astype("int32"), d.shape(0, 2)
    indices = order[:2], order[2:].reshape(2, 2)
    return dict(indices=indices, data=tuple(d.array([*at.shape, *rest]) for at in indices))


@case("SegmentSum SegmentMean", WIDE + INTEGERS)
def segments(d):
    return dict(data=d.array([6, *d.shape(0, 2)]), segment_ids=np.sort(d.indices([6], 4)))


@case("SparseSegmentSum SparseSegmentMean SparseSegmentSqrtN", FLOATS)
def _(d):
    return segments(d) | dict(indices=d.indices([6], 6))


@case("UnsortedSegmentSum", NUMBERS)
def _(d):
    ids = d.indices([4, 3][: d.int(1, 2)], 3, -1)
    return dict(data=d.array([4, 3]), segment_ids=ids, num_segments=4)


# Resizing
IMAGES = (np.float32, np.float32, np.float64, np.float16, np.uint8, np.int32)


def images(d):
    return dict(images=d.array([2, *d.ints(2, 1, 14), d.int(1, 3)]), size=d.ints(2, 1, 20))


@case("ResizeBilinear ResizeBicubic ResizeNearestNeighbor", IMAGES)
def _(d):
    return images(d) | d.pick({}, dict(align_corners=True), dict(half_pixel_centers=True))


case("ResizeArea", IMAGES, lambda d: images(d) | dict(align_corners=d.flag()))


@case("ScaleAndTranslate", IMAGES)
def _(d):
    given = images(d)
    scale = np.divide(given["size"], given["images"].shape[1:3], dtype=np.float32)
    kernels = "lanczos1 lanczos3 lanczos5 gaussian box triangle keyscubic mitchellcubic"
    shift = d.array([2], np.float32) * d.flag()
    options = dict(kernel_type=d.pick(*kernels.split()), antialias=d.flag())
    return given | options | dict(scale=scale, translation=shift)


@case("CropAndResize", IMAGES)
def _(d):
    image, size = images(d).values()
    boxes = d.random.uniform(-0.2, 1.2, (3, 4)).astype("float32")
    options = dict(method=d.pick("bilinear", "nearest"), extrapolation_value=d.pick(0.0, 2.0))
    return dict(image=image, boxes=boxes, box_ind=d.indices([3], 2), crop_size=size) | options


# Signals
def spectrum(rank):
    return lambda d: dict(input=d.array([2, 6, 8]), fft_length=d.ints(rank, 2, 6))


case("RFFT", SINGLE, spectrum(1))
case("RFFT2D", SINGLE, spectrum(2))
case("IRFFT", COMPLEX[:1], spectrum(1))
case("IRFFT2D", COMPLEX[:1], spectrum(2))


def quantized(d, shape):
    low = d.array(shape)
    limits = dict(min=low, max=np.asarray(low + d.positive(shape)))
    return dict(inputs=d.array([5, 3]), num_bits=d.int(2, 8), narrow_range=d.flag()) | limits


case(
    "FakeQuantWithMinMaxArgs", SINGLE, lambda d: quantized(d, []) | dict(min=-1.3, max=d.int(1, 6))
)
case("FakeQuantWithMinMaxVars", SINGLE, lambda d: quantized(d, []))
case("FakeQuantWithMinMaxVarsPerChannel", SINGLE, lambda d: quantized(d, [3]))


# Products and norms
@case("MatMul", NUMBERS)
def _(d):
    turned = dict(transpose_a=d.flag(), transpose_b=d.flag())
    a, b = (d.array([d.int(1, 4), 3]) for _ in range(2))
    return (
        dict(a=a.T if turned["transpose_a"] else a, b=b if turned["transpose_b"] else b.T) | turned
    )


@case("BatchMatMul", WIDE + COMPLEX)
def batched(d, other=(2, 3)):
    return dict(x=d.array([2, 3, 4, 4]), y=d.array([*other, 4, 4]), adj_x=d.flag(), adj_y=d.flag())


case("BatchMatMulV2", NUMBERS, lambda d: batched(d, d.broadcastable([2, 3])))


@case("BatchMatMulV3", (*WIDE, np.int8))
def _(d):
    return batched(d) | dict(Tout=np.int32 if d.dtype is np.int8 else d.dtype)


@case("Einsum", FLOATS)
def _(d):
    equation = d.pick("abc,cd->abd", "...c,dc->...d", "abc,abd->adc", "aab->b", "ab,cd->cadb")
    sizes = dict(zip("abcd.", d.ints(5), strict=True))
    operands = equation.partition("->")[0].split(",")
    return dict(inputs=tuple(d.array([sizes[n] for n in x]) for x in operands), equation=equation)


@case("BiasAdd", NUMBERS)
def _(d):
    x, layout = d.array(d.shape(3)), d.pick("NHWC", "NCHW")
    return dict(value=x, bias=d.array([x.shape[layout.index("C") % 3 or -1]]), data_format=layout)


case("Softmax LogSoftmax", FLOATS, lambda d: dict(logits=d.array(d.shape(1))))


@case("SoftmaxCrossEntropyWithLogits", FLOATS)
def _(d):
    return dict(features=d.array([3, 4]), labels=d.positive([3, 4]))


@case("SparseSoftmaxCrossEntropyWithLogits", FLOATS)
def _(d):
    return dict(features=d.array([3, 4]), labels=d.indices([3], 4))


@case("LRN", SINGLE)
def _(d):
    options = dict(depth_radius=d.int(0, 3), bias=d.pick(1.0, 2.0), beta=d.pick(0.5, 0.75))
    return dict(input=d.array(d.ints(4, 1, 6)), alpha=d.pick(1.0, 0.01)) | options


@case("FusedBatchNorm", SINGLE)
@case("FusedBatchNormV2 FusedBatchNormV3", (np.float32, np.float16, BFLOAT16))
def _(d):
    parts = {name: d.positive([3], np.float32) for name in ("scale", "offset", "mean", "variance")}
    options = dict(data_format=d.pick("NHWC", "NCHW"), is_training=d.flag())
    return dict(x=d.array([2, 3, 4, 3]), epsilon=d.pick(1e-3, 0.1)) | parts | options


# Windows
def window(d, rank, can_dilate=False, is_explicit=False):
    steps, ones = [1, *d.ints(rank, 1, 3), 1], [1] * (rank + 2)
    options = dict(strides=steps, padding=d.pick("SAME", "VALID"))
    if can_dilate and d.flag():
        options |= dict(strides=ones, dilations=steps)
    if is_explicit and d.flag():
        options |= dict(padding="EXPLICIT", explicit_paddings=[0, 0, *d.ints(4, 0, 1), 0, 0])
    return options


def volume(d, rank, channels=2):
    return d.array([2, *d.ints(rank, 7, 9), channels])


@case("Conv2D", FLOATS)
def _(d):
    x, kernel = volume(d, 2, d.pick(2, 4)), d.array([*d.ints(2, 1, 3), 2, 4])
    return dict(input=x, filter=kernel) | window(d, 2, True, True)


@case("Conv3D", WIDE)
def _(d):
    return dict(input=volume(d, 3), filter=d.array([*d.ints(3, 1, 3), 2, 3])) | window(d, 3)


@case("DepthwiseConv2dNative", WIDE)
def _(d):
    step, kernel = d.int(1, 3), d.array([*d.ints(2, 1, 3), 2, d.int(1, 2)])
    options = window(d, 2, is_explicit=True) | dict(strides=[1, step, step, 1])
    return dict(input=volume(d, 2), filter=kernel) | options


def transposed(forward, rank):
    def draw(d):
        x, kernel = volume(d, rank), d.array([*d.ints(rank, 1, 3), 2, 3])
        options = window(d, rank, is_explicit=rank == 2)
        y = d.array(forward(input=x, filter=kernel, **options).shape)
        return dict(input_sizes=list(x.shape), filter=kernel, out_backprop=y) | options

    return draw


case("Conv2DBackpropInput", WIDE, transposed(tf.raw_ops.Conv2D, 2))
case("Conv3DBackpropInputV2", WIDE, transposed(tf.raw_ops.Conv3D, 3))


def pooled(d, rank=2, name="input"):
    return {name: volume(d, rank), "ksize": [1, *d.ints(rank, 1, 4), 1]} | window(d, rank)


case("MaxPool MaxPoolV2", NUMBERS, pooled)
case("AvgPool", FLOATS, lambda d: pooled(d, name="value"))
case("MaxPool3D AvgPool3D", SINGLE, lambda d: pooled(d, 3))
case("MaxPoolWithArgmax", NUMBERS, lambda d: pooled(d) | dict(include_batch_in_index=d.flag()))


@case("ExtractImagePatches", NUMBERS)
def _(d):
    sizes, rates = ([1, *d.ints(2, 1, 3), 1] for _ in range(2))
    return dict(images=volume(d, 2), ksizes=sizes, rates=rates) | window(d, 2)

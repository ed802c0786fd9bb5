"""Every layer of torch.nn, forwards and backwards, gives eager's results when it is compiled, or is refused."""

import copy

import pytest
import torch
from programs import Cases
from torch import nn

from noeira_cli.kernels.compiler import find_compiler
from noeira_cli.kernels.plan.operations import MistracedError
from noeira_cli.kernels.runner import prepare

pytestmark = pytest.mark.skipif(find_compiler() is None, reason="no C++ compiler: install g++")

SIMPLE = """Identity Flatten ReLU ReLU6 Hardtanh Sigmoid Tanh LogSigmoid Softsign Tanhshrink Softplus Softshrink
Hardshrink Hardsigmoid Hardswish ELU CELU SELU GELU GLU SiLU Mish LeakyReLU PReLU RReLU Dropout AlphaDropout"""
LOSSES = "L1Loss MSELoss SmoothL1Loss HuberLoss PoissonNLLLoss BCEWithLogitsLoss MultiLabelSoftMarginLoss"
IMAGES = {1: "line", 2: "image", 3: "volume"}
LAYERS = {
    "activations": [
        *(f"{name}() x" for name in SIMPLE.split()),
        *("Softmax(1) x", "Softmin(0) x", "LogSoftmax(1) x", "Softmax2d() image", "Threshold(0.1,2) x"),
        *(f"Dropout{n}d() {data}" for n, data in IMAGES.items()),
        *("FeatureAlphaDropout() image", "Linear(6,5) x", "Bilinear(6,6,3) x,y", "Unflatten(1,(2,3)) x"),
        *("Embedding(6,3,padding_idx=0) classes", "EmbeddingBag(6,3) classes[None]"),
        *("CosineSimilarity() x,y", "PairwiseDistance() x,y"),
    ],
    "losses": [
        *(f"{name}() x,y.sigmoid()" for name in LOSSES.split()),
        *(f"{name}() x,classes" for name in ("NLLLoss", "CrossEntropyLoss", "MultiMarginLoss")),
        *("BCELoss() x.sigmoid(),y.sigmoid()", "SoftMarginLoss() x,y.sign().data", "HingeEmbeddingLoss() x,y.sign()"),
        *("MarginRankingLoss() x,y,y.sign()", "CosineEmbeddingLoss() x,y,y[:,0].sign()", "GaussianNLLLoss() x,y,y*y"),
        *("TripletMarginLoss() x,y,-y", "KLDivLoss(reduction='sum') x,y*y", "TripletMarginWithDistanceLoss() x,y,-y"),
        *("MultiLabelMarginLoss() x,classes[:,None].expand(4,6)", "AdaptiveLogSoftmaxWithLoss(6,6,[3]) x,classes"),
        *["LinearCrossEntropyLoss(6,6) x,classes"] * hasattr(nn, "LinearCrossEntropyLoss"),
        "CTCLoss() line.log_softmax(2),classes[:,None]%5+1,(2,2,2,2),(1,1,1,1)",
    ],
    "norms": [
        *(f"BatchNorm{n}d(4) {data}" for n, data in IMAGES.items()),
        *(f"InstanceNorm{n}d(4,affine=True,track_running_stats=True) {data}" for n, data in IMAGES.items()),
        *("LayerNorm(6) x", "RMSNorm(6) x", "GroupNorm(2,4) image", "LocalResponseNorm(2) image"),
        *("CrossMapLRN2d(3) image", "SyncBatchNorm(4).eval() image"),
    ],
    "convolutions": [
        *(f"{name}{n}d(4,2,2) {data}" for name in ("Conv", "ConvTranspose") for n, data in IMAGES.items()),
        *("Conv2d(4,2,3,padding=1,groups=2) image.contiguous(memory_format=torch.channels_last)", "Unfold(2) image"),
        *("Fold((3,4),2) line", "PixelShuffle(2) image", "PixelUnshuffle(2) image", "ChannelShuffle(2) image"),
        *("Upsample((7,9),mode='bicubic') image", "UpsamplingNearest2d(8) image", "UpsamplingBilinear2d(8) image"),
    ],
    "pools": [
        *(
            f"{name}Pool{n}d(2) {data}"
            for name in ("Max", "Avg", "AdaptiveMax", "AdaptiveAvg")
            for n, data in IMAGES.items()
        ),
        *(f"LPPool{n}d(2,2) {data}" for n, data in IMAGES.items()),
        *(f"MaxUnpool{n}d(2) *nn.MaxPool{n}d(2,return_indices=True)({data})" for n, data in IMAGES.items()),
        *("FractionalMaxPool2d(2,3) image", "FractionalMaxPool3d(2,2) volume"),
    ],
    "pads": [
        *(
            f"{name}Pad{n}d(1) {data}"
            for name in ("Reflection", "Replication", "Zero", "Circular")
            for n, data in IMAGES.items()
        ),
        *(f"ConstantPad{n}d(1,3) {data}" for n, data in IMAGES.items()),
    ],
    "recurrent": [
        *(f"{name}Cell(6,3) x" for name in ("RNN", "LSTM", "GRU")),
        *("RNN(6,3) line", "GRU(6,3,bidirectional=True) line", "LSTM(6,3,2,batch_first=True) line[:,:2]"),
    ],
    "attention": [
        *("MultiheadAttention(6,2) line,line,line", "Transformer(6,2,1,1,4,batch_first=True) line,line"),
    ],
}
"""Each is a layer and its arguments. The transformer holds the four classes that it is made of."""
REFUSED = {"GaussianNLLLoss", "AdaptiveLogSoftmaxWithLoss", "CTCLoss"}
"""They read a tensor's value, so a run falls back to eager."""
NOT_LAYERS = "Module Sequential ModuleList ModuleDict ParameterList ParameterDict Container DataParallel RNNBase"
NOT_LAYERS += " RNNCellBase NLLLoss2d"  # the last is an old name


class Layers(nn.Module):
    """Keeps each layer's results, and their gradients by its inputs and weights."""

    def __init__(self, texts):
        super().__init__()
        torch.manual_seed(0)
        self.texts, self.layers = texts, nn.ModuleList(eval(f"nn.{text.split()[0]}") for text in texts)
        shapes = {"x": (4, 6), "y": (4, 6), "line": (2, 4, 6), "image": (2, 4, 6, 4), "volume": (2, 4, 4, 4, 4)}
        self.inputs = nn.ParameterDict({name: torch.randn(shape) for name, shape in shapes.items()})
        self.register_buffer("classes", torch.tensor([5, 0, 2, 2]))
        for index, result in enumerate(self.results()):
            self.register_buffer(f"{name_of(texts[index])}_{index}", torch.zeros_like(result))

    def results(self):
        for text, layer in zip(self.texts, self.layers, strict=True):
            names = {"layer": layer, "classes": self.classes, **self.inputs}
            results = torch.utils._pytree.tree_leaves(eval(f"layer({text.split()[1]})", globals() | names))
            loss = sum(result.sin().sum() for result in results)
            gradients = torch.autograd.grad(loss, [*self.inputs.values(), *layer.parameters()], allow_unused=True)
            yield torch.cat([each.detach().flatten() for each in (*results, *gradients) if each is not None])

    def forward(self):
        for kept, result in zip(list(self.buffers(recurse=False))[1:], self.results(), strict=True):
            kept.copy_(result)


def name_of(text):
    return text.partition("(")[0]


def test_the_list_has_every_layer():
    listed = Layers([text for texts in LAYERS.values() for text in texts]).layers.modules()
    classes = {name for name, value in vars(nn).items() if isinstance(value, type) and issubclass(value, nn.Module)}
    missing = classes - {type(layer).__name__ for layer in listed} - set(NOT_LAYERS.split())
    assert {name for name in missing if not name.startswith("Lazy")} == set()  # a lazy one becomes its plain class


@pytest.mark.slow
@pytest.mark.parametrize("kind", LAYERS)
def test_compiled_layers_follow_eager(kind):
    ours = Layers([text for text in LAYERS[kind] if name_of(text) not in REFUSED])
    theirs = copy.deepcopy(ours)
    for kernel in (prepare(ours, ours.forward, compiled=True), theirs):
        torch.manual_seed(1)
        kernel()
        kernel()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("text", [text for texts in LAYERS.values() for text in texts if name_of(text) in REFUSED])
def test_the_other_layers_are_refused_before_they_run(text):
    layers = Layers([text])
    with pytest.raises(RuntimeError):
        prepare(layers, layers.forward, compiled=True)


@torch.library.custom_op("tests::misdescribed", mutates_args=())
def misdescribed(x: torch.Tensor, how: str) -> torch.Tensor:
    return {"strides": x.T.contiguous().T + 1, "shape": x.repeat(9, 9), "dtype": x.double()}[how]


misdescribed.register_fake(lambda x, how: torch.empty_like(x))


@pytest.mark.parametrize("how", ["strides", "shape", "dtype"])
def test_what_torch_hands_back_is_never_taken_to_be_as_traced(how):
    cases = Cases([f"torch.ops.tests.misdescribed(x, '{how}')[:2, :3].float() * 2"], x=torch.randn(2, 3))
    kernel = prepare(cases, cases.forward, compiled=True)
    if how == "strides":
        kernel()
        assert torch.equal(cases.result_0, (cases.x + 1) * 2)
    else:
        with pytest.raises(MistracedError, match="where torch's tracing predicts"):
            kernel()

"""The networks that get random weights. Each entry of the two tables gives a module and its input's shape."""

from collections.abc import Callable

import torch
import transformers as hf
from torch import Tensor, nn

Activation = Callable[[], nn.Module]
PICTURE = (1, 3, 224, 224)


def conv(
    inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1, activation: Activation = nn.ReLU
) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


def deconv(inputs: int, outputs: int, stride: int = 2, pad: int = 1) -> nn.Module:
    convolution = nn.ConvTranspose2d(inputs, outputs, 4, stride, pad, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Gated(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x * super().forward(x)


class FirstOutput(nn.Sequential):
    """A model of transformers, which gives a record of results."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)[0]


class UNet(nn.Module):
    """One level, with those below it."""

    def __init__(self, rank: int, inputs: int, width: int, *deeper: int) -> None:
        super().__init__()
        convolution, norm, pool, enlarge = (
            getattr(nn, f"{kind}{rank}d") for kind in ("Conv", "BatchNorm", "MaxPool", "ConvTranspose")
        )

        def pair(channels: int) -> nn.Module:
            first = convolution(channels, width, 3, padding=1), norm(width), nn.ReLU()
            return nn.Sequential(*first, convolution(width, width, 3, padding=1), norm(width), nn.ReLU())

        self.encode = pair(inputs)
        self.below = None
        if deeper:
            self.below = nn.Sequential(pool(2), UNet(rank, width, *deeper), enlarge(deeper[0], width, 2, 2))
            self.decode = pair(2 * width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.encode(x)
        return x if self.below is None else self.decode(torch.cat([x, self.below(x)], 1))


def cyclegan() -> nn.Module:
    """The generator with six blocks, at half its width."""

    def mirrored(inputs: int, outputs: int, kernel: int) -> list[nn.Module]:
        return [nn.ReflectionPad2d(kernel // 2), nn.Conv2d(inputs, outputs, kernel)]

    def normed(channels: int) -> list[nn.Module]:
        return [nn.InstanceNorm2d(channels), nn.ReLU()]

    layers = [*mirrored(3, 32, 7), *normed(32)]
    for width in 64, 128:
        layers += [nn.Conv2d(width // 2, width, 3, 2, 1), *normed(width)]
    for _ in range(6):
        layers += [Residual(*mirrored(128, 128, 3), *normed(128), *mirrored(128, 128, 3), nn.InstanceNorm2d(128))]
    for width in 64, 32:
        layers += [nn.ConvTranspose2d(2 * width, width, 3, 2, 1, 1), *normed(width)]
    return nn.Sequential(*layers, *mirrored(32, 3, 7), nn.Tanh())


def dcgan() -> nn.Module:
    doublings = [deconv(2 * width, width) for width in (256, 128, 64)]
    return nn.Sequential(deconv(100, 512, 1, 0), *doublings, nn.ConvTranspose2d(64, 3, 4, 2, 1), nn.Tanh())


def fsrcnn() -> nn.Module:
    layers = []
    for inputs, outputs, kernel in [(1, 56, 5), (56, 12, 1), *[(12, 12, 3)] * 4, (12, 56, 1)]:
        layers += [nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2), nn.PReLU(outputs)]
    return nn.Sequential(*layers, nn.ConvTranspose2d(56, 1, 9, 3, 4, 2))


def hifigan() -> nn.Module:
    """Version 2."""
    config = hf.SpeechT5HifiGanConfig(
        upsample_initial_channel=128,
        upsample_rates=[8, 8, 2, 2],
        upsample_kernel_sizes=[16, 16, 4, 4],
        normalize_before=False,
    )
    return Vocoder(hf.SpeechT5HifiGan(config))


class Vocoder(nn.Sequential):
    """Takes its frames on the last axis, as the original does."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.transpose(1, 2)).unsqueeze(1)


def pose_resnet18() -> nn.Module:
    config = hf.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    head = deconv(512, 256), deconv(256, 256), deconv(256, 256), nn.Conv2d(256, 17, 1)
    return nn.Sequential(FirstOutput(hf.ResNetModel(config)), *head)


def inverted_residual(
    inputs: int, hidden: int, outputs: int, kernel: int, stride: int, activation: Activation, *gate: nn.Module
) -> nn.Module:
    layers = [] if hidden == inputs else [conv(inputs, hidden, activation=activation)]
    layers += [conv(hidden, hidden, kernel, stride, hidden, activation), *gate]
    layers += [conv(hidden, outputs, activation=nn.Identity)]
    return Residual(*layers) if stride == 1 and inputs == outputs else nn.Sequential(*layers)


def squeeze_and_excite(channels: int, squeezed: int, activation: Activation, gate: Activation) -> nn.Module:
    squeeze = nn.AdaptiveAvgPool2d(1), nn.Conv2d(channels, squeezed, 1), activation()
    return Gated(*squeeze, nn.Conv2d(squeezed, channels, 1), gate())


def mobile_classifier(stages: list[tuple[int, ...]], activation: Activation, gated: bool) -> nn.Module:
    """A stage is its expansion, channels, blocks, kernel and stride."""
    layers = [conv(3, 32, 3, 2, activation=activation)]
    inputs = 32
    for expansion, outputs, blocks, kernel, first_stride in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            hidden = expansion * inputs
            gate = [squeeze_and_excite(hidden, inputs // 4, activation, nn.Sigmoid)] if gated else []
            layers.append(inverted_residual(inputs, hidden, outputs, kernel, stride, activation, *gate))
            inputs = outputs
    head = conv(inputs, 1280, activation=activation), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000)
    return nn.Sequential(*layers, *head)


def mobilenet_v2() -> nn.Module:
    stages = [(1, 16, 1, 3, 1), (6, 24, 2, 3, 2), (6, 32, 3, 3, 2), (6, 64, 4, 3, 2)]
    stages += [(6, 96, 3, 3, 1), (6, 160, 3, 3, 2), (6, 320, 1, 3, 1)]
    return mobile_classifier(stages, nn.ReLU6, gated=False)


def efficientnet_b0() -> nn.Module:
    stages = [(1, 16, 1, 3, 1), (6, 24, 2, 3, 2), (6, 40, 2, 5, 2), (6, 80, 3, 3, 2)]
    stages += [(6, 112, 3, 5, 1), (6, 192, 4, 5, 2), (6, 320, 1, 3, 1)]
    return mobile_classifier(stages, nn.SiLU, gated=True)


def mobilenet_v3_small() -> nn.Module:
    # Hidden channels, squeezed ones (0 for no gate), outputs, kernel and stride.
    blocks = [(16, 8, 16, 3, 2), (72, 0, 24, 3, 2), (88, 0, 24, 3, 1), (96, 24, 40, 5, 2), *[(240, 64, 40, 5, 1)] * 2]
    blocks += [(120, 32, 48, 5, 1), (144, 40, 48, 5, 1), (288, 72, 96, 5, 2), *[(576, 144, 96, 5, 1)] * 2]
    layers = [conv(3, 16, 3, 2, activation=nn.Hardswish)]
    inputs = 16
    for hidden, squeezed, outputs, kernel, stride in blocks:
        activation = nn.ReLU if kernel == 3 else nn.Hardswish
        gate = [squeeze_and_excite(hidden, squeezed, nn.ReLU, nn.Hardsigmoid)] if squeezed else []
        layers.append(inverted_residual(inputs, hidden, outputs, kernel, stride, activation, *gate))
        inputs = outputs
    layers += [conv(96, 576, activation=nn.Hardswish), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(576, 1024), nn.Hardswish(), nn.Linear(1024, 1000))


def silu_conv(inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> nn.Module:
    return conv(inputs, outputs, kernel, stride, activation=nn.SiLU)


class CrossStage(nn.Module):
    """Half of the channels pass a chain of blocks, and what each of those gives is kept."""

    def __init__(self, inputs: int, outputs: int, blocks: int = 1, block: type[nn.Sequential] = nn.Sequential) -> None:
        super().__init__()
        half = outputs // 2
        self.enter = silu_conv(inputs, outputs)
        self.chain = nn.ModuleList(block(silu_conv(half, half, 3), silu_conv(half, half, 3)) for _ in range(blocks))
        self.leave = silu_conv((2 + blocks) * half, outputs)

    def forward(self, x: Tensor) -> Tensor:
        entered = self.enter(x)
        parts = list(entered.split(self.enter[0].out_channels // 2, 1))
        for block in self.chain:
            parts.append(block(parts[-1]))
        return self.leave(torch.cat(parts, 1))


class Detector(nn.Module):
    """In the style of YOLO, at the nano size. It gives 4 distances and 80 scores for each cell of three grids."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = silu_conv(3, 16, 3, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(silu_conv(width // 2, width, 3, 2), CrossStage(width, width, blocks, Residual))
            for width, blocks in [(32, 1), (64, 2), (128, 2), (256, 1)]
        )
        self.narrow = silu_conv(256, 128)
        self.widen = silu_conv(512, 256)
        self.rising = nn.ModuleList([CrossStage(384, 128), CrossStage(192, 64)])
        self.halving = nn.ModuleList(silu_conv(width, width, 3, 2) for width in (64, 128))
        self.falling = nn.ModuleList([CrossStage(192, 128), CrossStage(384, 256)])
        self.boxes = self._heads(64)
        self.scores = self._heads(80)

    @staticmethod
    def _heads(outputs: int) -> nn.ModuleList:
        return nn.ModuleList(
            nn.Sequential(silu_conv(width, outputs, 3), silu_conv(outputs, outputs, 3), nn.Conv2d(outputs, outputs, 1))
            for width in (64, 128, 256)
        )

    def forward(self, x: Tensor) -> Tensor:
        maps = [self.stem(x)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        pooled = [self.narrow(maps.pop())]
        for _ in range(3):
            pooled.append(nn.functional.max_pool2d(pooled[-1], 5, 1, 2))
        pyramid = [self.widen(torch.cat(pooled, 1))]
        for merge in self.rising:
            pyramid.append(merge(torch.cat([nn.functional.interpolate(pyramid[-1], scale_factor=2), maps.pop()], 1)))
        grids = [pyramid.pop()]
        for halve, merge in zip(self.halving, self.falling):
            grids.append(merge(torch.cat([halve(grids[-1]), pyramid.pop()], 1)))
        bins = torch.cat([head(grid).flatten(2) for head, grid in zip(self.boxes, grids)], 2)
        scores = torch.cat([head(grid).flatten(2) for head, grid in zip(self.scores, grids)], 2)
        chances = bins.reshape(1, 4, 16, -1).transpose(1, 2).softmax(1)
        distances = nn.functional.conv2d(chances, torch.arange(16.0).reshape(1, 16, 1, 1))
        return torch.cat([distances.reshape(1, 4, -1), scores.sigmoid()], 1)


def classifier(config: type[hf.PretrainedConfig], **sizes: object) -> nn.Module:
    return FirstOutput(hf.AutoModelForImageClassification.from_config(config(num_labels=1000, **sizes)))


def regnet_y_800mf() -> nn.Module:
    return classifier(hf.RegNetConfig, depths=[1, 3, 8, 2], hidden_sizes=[64, 128, 320, 768], groups_width=16)


def convnext_atto() -> nn.Module:
    return classifier(hf.ConvNextConfig, depths=[2, 2, 6, 2], hidden_sizes=[40, 80, 160, 320])


def vit_small() -> nn.Module:
    return classifier(hf.ViTConfig, hidden_size=384, num_attention_heads=6, intermediate_size=1536)


def segformer_b0() -> nn.Module:
    return FirstOutput(hf.SegformerForSemanticSegmentation(hf.SegformerConfig(num_labels=19)))


DECODERS = {
    "cyclegan": (cyclegan, (1, 3, 192, 192)),
    "dcgan": (dcgan, (4, 100, 1, 1)),
    "fsrcnn": (fsrcnn, (1, 1, 180, 240)),
    "hifigan": (hifigan, (1, 80, 100)),
    "pose_resnet18": (pose_resnet18, (1, 3, 256, 192)),
    "segformer_b0": (segformer_b0, (1, 3, 256, 256)),
    "unet2d": (lambda: nn.Sequential(UNet(2, 3, 16, 32, 64, 128, 256), nn.Conv2d(16, 4, 1)), (1, 3, 256, 256)),
    "unet3d": (lambda: nn.Sequential(UNet(3, 1, 16, 32, 64), nn.Conv3d(16, 3, 1)), (1, 1, 32, 48, 48)),
}
EVERYDAY = {
    "convnext_atto": (convnext_atto, PICTURE),
    "efficientnet_b0": (efficientnet_b0, PICTURE),
    "mobilenet_v2": (mobilenet_v2, PICTURE),
    "mobilenet_v3_small": (mobilenet_v3_small, PICTURE),
    "regnet_y_800mf": (regnet_y_800mf, PICTURE),
    "resnet50": (lambda: classifier(hf.ResNetConfig), PICTURE),
    "vit_small": (vit_small, PICTURE),
    "whisper_tiny_encoder": (lambda: FirstOutput(hf.WhisperModel(hf.WhisperConfig()).encoder), (1, 80, 3000)),
    "yolo_style": (Detector, (1, 3, 640, 640)),
}

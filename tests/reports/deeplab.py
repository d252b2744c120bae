"""Founding report 2: DeepLabV3, quantized in eager mode for fbgemm."""

from tests.engine_builder.export.pytorch import needs

torch, torchvision = needs("torch"), needs("torchvision")
quantization = torch.ao.quantization


class DeepLab(torch.nn.Module):
    def __init__(self, blocks, classes=10):
        super().__init__()
        resnet = torchvision.models.quantization.resnet
        net = resnet.QuantizableResNet(
            resnet.QuantizableBottleneck, blocks, replace_stride_with_dilation=[False, True, True]
        )
        for block in (block for layer in (net.layer1, net.layer2, net.layer3, net.layer4) for block in layer):
            torch.nn.init.constant_(
                block.bn3.weight, 0.2
            )  # As after training; at 1, noise grows without end.
        net.eval().fuse_model()
        self.backbone = torch.nn.Sequential(*list(net.children())[:8])
        head = torchvision.models.segmentation.deeplabv3.DeepLabHead(2048, classes).eval()
        aspp = head[0]
        for branch in (*aspp.convs[:-1], aspp.project):
            quantization.fuse_modules(branch, ["0", "1", "2"], inplace=True)
        quantization.fuse_modules(aspp.convs[-1], ["1", "2", "3"], inplace=True)
        quantization.fuse_modules(head, ["1", "2", "3"], inplace=True)
        self.branches, self.head = aspp.convs, torch.nn.Sequential(aspp.project, *list(head)[1:])
        self.quant, self.dequant = quantization.QuantStub(), quantization.DeQuantStub()
        self.join = torch.ao.nn.quantized.FloatFunctional()

    def forward(self, pixels):
        features = self.backbone(self.quant(pixels))
        logits = self.head(self.join.cat([branch(features) for branch in self.branches], dim=1))
        return torch.nn.functional.interpolate(self.dequant(logits), pixels.shape[2:], mode="bilinear")


def resnet50(blocks=(3, 4, 6, 3)):
    torch.manual_seed(0)
    model = DeepLab(blocks).eval()
    model.qconfig = quantization.get_default_qconfig("fbgemm")
    quantization.prepare(model, inplace=True)
    with torch.no_grad():
        model(torch.randn(1, 3, 96, 96))
    return quantization.convert(model, inplace=True)

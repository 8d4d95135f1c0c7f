import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import randomize
from torch import nn
from torch.nn import functional as F

from cm2ray import UserError
from cm2ray.networks.convert import build_initial_state_dict
from cm2ray.networks.convnets import GroupBatchNorm
from cm2ray.networks.pytorchvideo_hub import import_hub
from cm2ray.networks.sensor import VideoBackbone
from cm2ray.networks.settings import EncoderSettings, EncoderSpec


@pytest.mark.parametrize("kind", ["x3d", "i3d"])
def test_convnet_feature_matches_pytorchvideo(kind):
    torch.manual_seed(0)
    hub = import_hub()
    reference = {"x3d": hub.x3d_xs, "i3d": hub.i3d_r50}[kind]().eval()
    for layer in reference.modules():
        if isinstance(layer, nn.BatchNorm3d):
            randomize(layer).running_mean.normal_(0, 0.1)
    frames = torch.randint(256, (2, 4, 32, 32, 3), dtype=torch.uint8)
    volume = ((frames / 255 - 0.45) / 0.225).permute(0, 4, 1, 2, 3)
    for block in reference.blocks[:-1]:
        volume = block(volume)
    if kind == "x3d":
        head = reference.blocks[-1].pool
        volume = head.pre_norm(head.pre_conv(volume)).relu()
    expected = F.layer_norm(volume.mean((2, 3, 4)), volume.shape[1:2])

    architecture, state = build_initial_state_dict(
        reference.state_dict(), EncoderSettings(type=kind), 32
    )
    model = VideoBackbone(EncoderSpec(architecture, 4, None, False), state).eval()
    torch.testing.assert_close(model(frames), expected, atol=1e-4, rtol=0)

    with pytest.raises(UserError, match="does not fit pytorchvideo's"):
        other = "i3d" if kind == "x3d" else "x3d"
        build_initial_state_dict(reference.state_dict(), EncoderSettings(type=other), 32)


@given(present=st.lists(st.booleans(), min_size=1, max_size=5).filter(any), seed=st.integers(0, 99))
def test_group_batchnorm_matches_batchnorm_on_present_rows(present, seed):
    torch.manual_seed(seed)
    model = randomize(GroupBatchNorm(3))
    reference = nn.BatchNorm3d(3)
    reference.load_state_dict(model.state_dict())
    model.present_B = mask = torch.tensor(present)
    volume = (5 + torch.randn(len(mask), 3, 2, 2, 2)).requires_grad_()
    outputs = model(volume)[mask], reference(volume[mask])
    direction = torch.randn(3, 2, 2, 2)
    torch.testing.assert_close(*outputs, atol=1e-5, rtol=0)
    gradients = [torch.autograd.grad((output * direction).sum(), volume) for output in outputs]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)
    model.update_running_statistics()
    torch.testing.assert_close(model.running_mean, reference.running_mean)

"""The non-local block (Wang et al., CVPR 2018) with MDFE-Net's channel ratio r: z = x + BN(W · (θφᵀ / N) g)."""

from torch import Tensor, nn
from torch.nn import functional


class NonLocal(nn.Module):
    def __init__(self, channels: int, *, r: int, nla_softmax: bool) -> None:
        super().__init__()
        self.inner = channels // r
        self.softmax = nla_softmax
        # On channels-last data a 1×1 convolution is a linear layer, and θ, φ and g can share one.
        self.project = nn.Linear(channels, 3 * self.inner)
        self.restore = nn.Linear(self.inner, channels, bias=False)
        self.norm = nn.BatchNorm2d(channels)
        nn.init.zeros_(self.norm.weight)  # The block is initialised to the identity function.

    def forward(self, x: Tensor) -> Tensor:  # [B, C, H, W]
        batch_size, _, height, width = x.shape
        position_count = height * width
        theta, phi, g = self.project(x.permute(0, 2, 3, 1).flatten(1, 2)).chunk(3, dim=2)  # [B, N, C/r] each
        if self.softmax:
            y = functional.scaled_dot_product_attention(theta[:, None], phi[:, None], g[:, None], scale=1.0)[:, 0]
        elif self.inner < position_count:
            # The product is associative, which avoids the N × N matrix. Scaling first keeps float16 in range.
            y = theta @ ((phi / position_count).mT @ g)
        else:
            y = (theta @ (phi / position_count).mT) @ g
        return x + self.norm(self.restore(y).view(batch_size, height, width, -1).permute(0, 3, 1, 2))

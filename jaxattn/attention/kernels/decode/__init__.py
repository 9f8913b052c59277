"""Attention for rows with few new tokens, which is bound by memory bandwidth."""

from jaxattn.attention.kernels.decode.hopper import HopperCTA
from jaxattn.attention.kernels.decode.latent import LatentCTA
from jaxattn.attention.kernels.decode.launch import DecodeKernel
from jaxattn.attention.kernels.decode.mma import MmaCTA
from jaxattn.attention.kernels.decode.wide import WideCTA

HOPPER, MMA = DecodeKernel(HopperCTA, WideCTA, LatentCTA), DecodeKernel(MmaCTA)

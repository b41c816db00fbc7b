"""Tracking, robotics and vision in torch, whose products are large stacks of tiny matrices."""

import torch


def tracking(device):
    """Ten steps of a Kalman filter with torch-kf, for many targets that move in space."""
    from torch_kf import GaussianState
    from torch_kf.ckf import constant_kalman_filter

    torch.manual_seed(0)
    count = {"cpu": 20_000, "cuda": 500_000}[device]
    model = constant_kalman_filter(1.0, 0.1, dim=3).to(torch.device(device))
    spread = torch.eye(6, device=device) * (1 + torch.rand(count, 1, 1, device=device))
    start = GaussianState(torch.zeros(count, 6, 1, device=device), spread)
    positions = torch.randn(10, count, 3, 1, device=device)
    return lambda: model.filter(start, positions).mean[::97]


def kinematics(device):
    """The Jacobians of an arm of seven joints in many poses, with pytorch-kinematics."""
    import pytorch_kinematics as pk

    torch.manual_seed(0)
    links = "".join(f'<link name="l{i}"/>' for i in range(8))
    joints = "".join(
        f'<joint name="j{i}" type="continuous"><parent link="l{i}"/><child link="l{i + 1}"/>'
        f'<origin xyz="0 0.1 0.2" rpy="{(-1) ** i * 1.5} 0 0"/><axis xyz="0 0 1"/></joint>'
        for i in range(7)
    )
    arm = pk.build_serial_chain_from_urdf(f'<robot name="arm">{links}{joints}</robot>', "l7")
    angles = torch.rand({"cpu": 20_000, "cuda": 500_000}[device], 7, device=device)
    arm = arm.to(device=device)
    return lambda: arm.jacobian(angles)[::97]


def depth_warping(device):
    """Kornia renders frames from another camera's place, given their depths."""
    from kornia.geometry.depth import warp_frame_depth

    torch.manual_seed(0)
    count, height, width = {"cpu": (4, 240, 320), "cuda": (12, 480, 640)}[device]
    across = torch.linspace(0, 1, width, device=device)
    frames = across.repeat(count, 3, height, 1)
    depths = 2 + torch.rand(count, 1, height, width, device=device)
    camera = torch.tensor([[width, 0, width / 2], [0, width, height / 2], [0, 0, 1]], device=device)
    motion = torch.eye(4, device=device).repeat(count, 1, 1)
    motion[:, 0, 3] = 0.1
    cameras = camera.repeat(count, 1, 1)
    return lambda: warp_frame_depth(frames, depths, motion, cameras)[:, 0, ::16]

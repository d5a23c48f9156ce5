import torch


def relative_error(actual, expected):
    """‖actual − expected‖ / ‖expected‖; an expected zero must be met exactly."""
    actual, expected = (torch.as_tensor(t).detach().cpu().double() for t in (actual, expected))
    assert actual.shape == expected.shape, f"{actual.shape} is not {expected.shape}"
    difference = (actual - expected).norm()
    return 0.0 if difference == 0 else (difference / expected.norm()).item()


def assert_close(actual, expected, tolerance=1e-5, name=""):
    error = relative_error(actual, expected)
    assert error <= tolerance, f"{name}: relative error {error:.3g} exceeds {tolerance:g}"

"""Backward passes of CPU tensors on one of the engine's device threads, where a GPU's always run.

The engine has a thread for each device of a registered backend. A graph of one node on such a
device gets us onto that thread, and the real pass is started from there. A backend can be
registered only before a process's first backward pass, and for good, so this needs a new process.
"""

import threading

import torch
from torch.utils import backend_registration

IS_POSSIBLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")


class Token(torch.Tensor):
    """A scalar on the pretend device. Its inner list keeps profiles from counting its operators."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (), device="pretend:0")

    def __tensor_flatten__(self):
        return [], None

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return cls()


class Ferry(torch.autograd.Function):
    @staticmethod
    def forward(ctx, token):
        return Token()

    @staticmethod
    def backward(ctx, token):
        assert threading.current_thread() is not threading.main_thread()
        ctx.result = torch.autograd.graph._engine_run_backward(*ctx.args, **ctx.kwargs)


class Engine:
    def __init__(self, real):
        self.real, self.seed = real, Token()
        self.root = Ferry.apply(Token().requires_grad_())

    def __getattr__(self, name):
        return getattr(self.real, name)

    def run_backward(self, *args, **kwargs):
        if threading.current_thread() is not threading.main_thread():
            return self.real.run_backward(*args, **kwargs)
        node = self.root.grad_fn
        node.args, node.kwargs, node.result = args, kwargs, None
        try:
            self.real.run_backward((self.root,), (self.seed,), True, False, (), True, True)
            return node.result
        finally:
            del node.args, node.kwargs, node.result


def pytest_configure():
    """With ``pytest -p device_thread``, every backward pass runs there."""
    backend_registration._setup_privateuseone_for_python_backend("pretend")
    torch.pretend.get_amp_supported_dtype = lambda: [torch.bfloat16]
    variable = torch.autograd.Variable
    variable._execution_engine = Engine(variable._execution_engine)

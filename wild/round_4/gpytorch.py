"""GPyTorch's exact and variational Gaussian processes."""

from functools import partial

import gpytorch
import torch
from gpytorch import kernels, likelihoods, mlls, variational
from lightning import seed_everything
from torch.utils.data import DataLoader

from wild.round_3._data import friedman, standardised, tumours
from wild.round_3._training import Plain, accuracy, fit, loaders, split, squared_error


class Prior:
    def set_prior(self, columns):
        self.level = gpytorch.means.ConstantMean()
        self.kernel = kernels.ScaleKernel(kernels.RBFKernel(ard_num_dims=columns))

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.level(x), self.kernel(x))


class Exact(Prior, gpytorch.models.ExactGP):
    def __init__(self, x, y, columns):
        super().__init__(x, y, likelihoods.GaussianLikelihood())
        self.set_prior(columns)


class Sparse(Prior, gpytorch.models.ApproximateGP):
    def __init__(self, points):
        posterior = variational.CholeskyVariationalDistribution(len(points))
        super().__init__(variational.VariationalStrategy(self, points, posterior))
        self.set_prior(points.shape[1])


class Evidence(Plain):
    def __init__(self, model, objective, lr):
        super().__init__(model, lr)
        self.objective = objective

    def loss(self, x, y):
        return -self.objective(self.model(x), y)


class KernelOnly(Evidence):
    def configure_optimizers(self):
        return torch.optim.Adam(self.model.hyperparameters(), lr=self.lr)


def exact():
    seed_everything(0)
    (x, y), held_out = split(*friedman(400))
    model = Exact(x, y, 8)
    module = Evidence(model, mlls.ExactMarginalLogLikelihood(model.likelihood, model), lr=0.1)
    fit(module, DataLoader([(x, y)], batch_size=None), epochs=100)
    return squared_error(model(held_out[0]).mean, held_out[1])


def sparse(objective=mlls.VariationalELBO, kind=Evidence, seed=1):
    seed_everything(seed)
    training, held_out = split(*friedman(6000))
    model = Sparse(training[0][:64].clone())
    module = kind(model, objective(likelihoods.GaussianLikelihood(), model, 4800), lr=0.02)
    fit(module, *loaders(training, held_out, 256), epochs=22)
    return squared_error(model(held_out[0]).mean, held_out[1])


def classifier():
    seed_everything(3)
    x, y = tumours()
    training, held_out = split(standardised(x[:, :10]), y.float())
    model = Sparse(training[0][:32].clone())
    objective = mlls.VariationalELBO(likelihoods.BernoulliLikelihood(), model, len(training[0]))
    fit(Evidence(model, objective, lr=0.05), *loaders(training, held_out, 128), epochs=40)
    return accuracy(model(held_out[0]).mean > 0, held_out[1])


HEALTHY = {
    "exact": exact,
    "sparse": sparse,
    "predictive": partial(sparse, mlls.PredictiveLogLikelihood, seed=2),
    "classifier": classifier,
}
PLANTED = {"sparse_kernel_only": (("not-in-optimizer",), partial(sparse, kind=KernelOnly))}

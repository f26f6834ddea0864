"""Score and fit a batch of skeletons such as a language model writes. None is run as code."""

import numpy as np

import ptxexpr as px

# A driven, damped oscillator's acceleration, from its position, its velocity and the time.
rng = np.random.default_rng(0)
X = rng.uniform(-2, 2, (500, 3))
y = -1.5 * np.sin(X[:, 0]) - 0.3 * X[:, 1] ** 3 + 0.8 * np.cos(X[:, 2]) + rng.normal(0, 0.01, 500)
data = px.Dataset(X, y)

skeletons = [
    "params[0]*x[:, 0] + params[1]*x[:, 1] + params[2]",
    "params[0]*np.sin(x[:, 0]) + params[1]*x[:, 1]**3 + params[2]*np.cos(x[:, 2])",
    "params[0]*np.tanh(params[1]*x[:, 0]) + params[2]*np.sign(x[:, 1])*np.square(x[:, 1])",
    "k*x[0] + c*x[1] if x[1] > 0 else k*x[0] + d*x[1]",
    "a*torch.clamp(x[:, 0], min=-1, max=1) + b*torch.sigmoid(x[:, 1]) + c",
    "params[0]*(x[:, 0] - np.mean(x[:, 0]))",
    "params[0]*np.exp(-params[1]*x[:, 2]",
]
# Every name that is no column is a parameter. A skeleton that cannot be read scores inf.
population = px.Population(skeletons, parameters="free", errors="nan")
for index, reason in population.errors.items():
    print(f"Skeleton {index} is refused: {reason}")  # which is feedback for the model

print("MSE with every parameter at 1:", px.score(population, data).round(2))
result = px.fit(population, data, iterations=30)
best = int(np.argmin(result.loss))
print(result[best])

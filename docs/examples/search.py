"""A whole symbolic regression search, from the building blocks of `ptxexpr.search`.

    python search.py

It is given noisy periods of orbits, and finds Kepler's third law, T = 2π·sqrt(a³/M). On a GPU the
trees never leave it, and the loop never waits.
"""

import numpy as np

import ptxexpr as px
from ptxexpr.search import Grammar, drop_duplicates, pareto_front, tournament

SIZE, GENERATIONS = 4000, 40
PARSIMONY = 0.05  # a node must lower the loss by this share to be worth having

rng, names = np.random.default_rng(0), ["a", "M", "tilt"]  # the tilt is a decoy
table = rng.uniform(1, 5, (1000, 3)).astype(np.float32)
periods = 2 * np.pi * np.sqrt(table[:, 0] ** 3 / table[:, 1]) + rng.normal(0, 0.5, len(table))
data = px.Dataset(table, periods, variables=names)

grammar = Grammar({"add": 2, "sub": 2, "mul": 4, "div": 4, "sqrt": 1, "log": 1}, names, max_size=15)
trees = grammar.random(SIZE, seed=rng, dtype="float32", device=data.device)
for generation in range(GENERATIONS + 1):
    losses = px.score(grammar.read(trees), data, linear_scaling=True, wait=False)
    losses = drop_duplicates(trees, losses, by="loss")
    front = pareto_front(trees, losses)
    if generation < GENERATIONS:
        rule = {"lengths": trees.lengths, "parsimony": PARSIMONY, "seed": rng}
        parents, mates = tournament(losses, SIZE, **rule), tournament(losses, SIZE, **rule)
        trees = grammar.breed(trees, parents, mates, elite=front, seed=rng)

best = grammar.read(trees)[[index for index in front.tolist() if index >= 0]]
result = px.fit(best, data, linear_scaling=True, iterations=50)
texts = result.population.to_text(digits=4)
for size, loss, text in zip(best.sizes.tolist(), result.loss, texts, strict=True):
    print(f"{size:4} {loss:8.4g}  {text}")
print("T =", texts[result.description_length.argmin()])

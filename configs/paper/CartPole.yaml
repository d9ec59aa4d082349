# The settings published for VertexCBF (Derajić, Bernhard, Hönig, CoRL 2026).
env: CartPole
maximal: true
network:
  hidden: [32, 64, 64, 64, 32]
  beta: 10
search:
  method: branch_and_bound
  passes: 2
  labels: 400000
  width: 500
  steps: 50
  step: 0.05
  lookahead: 0
train:
  steps: 10000
  batch: full
  optimizer: adam
  learning_rate: 1e-3
  drop_at: 8000
  loss: squared
  pde_weight: 0.05
  pde_states: 800000
refine:
  rounds: 0
validation:
  horizon: 3
  step: 0.002

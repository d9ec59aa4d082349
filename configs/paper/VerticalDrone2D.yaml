# The settings published for VertexCBF (Derajić, Bernhard, Hönig, CoRL 2026).
env: VerticalDrone2D
maximal: true
network:
  hidden: [32, 32, 32, 32]
  beta: 10
search:
  method: branch_and_bound
  passes: 2
  labels: 6400
  grid: true
  width: 2000
  steps: 60
  step: 0.05
  lookahead: 0
train:
  steps: 10000
  batch: full
  optimizer: adam
  learning_rate: 1e-3
  drop_at: 7000
  loss: squared
  pde_weight: 0.7
  pde_states: 10000
  pde_grid: true
refine:
  rounds: 0
validation:
  horizon: 5
  step: 0.01

# A recipe for: safegym fit --config configs/template.yaml
# Every key may be left out. Those commented out show their defaults; null means "derived from the system".
# A count may be written as 1e5. docs/training.md gives the limits.

env: DoubleIntegrator2D  # a built-in system or a Gymnasium id; give file.py:Class with --env, never here

params:
  # The system's own parameters go here too, such as mass: 1.2
  domain: {px: [-5, 5], py: [-3, 3]}  # other ranges for states
  limits: {ax: [-2, 2], ay: [-2, 2]}  # other limits for controls
  enclosed: true  # the domain's bounds join the constraint, as walls and speed limits
  constraints:  # together these take the place of the system's own
    - {kind: circle, center: [-2, 0.5], radius: 0.8}
    - {kind: rectangle, center: [2, -0.5], size: [1, 2]}
  uncertainty:  # how far the real plant may be from its equations; docs/model-error.md explains each
    parameters: {}  # such as {mass: [0.9, 1.2]}
    actuators: 0  # each control arrives off by up to this share of its half range
    disturbance: {}  # such as {vx: 0.05}: up to this much is added to a state's rate
    noise: {}  # such as {px: 0.01}: the bound on the error of a state's estimate
    delay: 0  # whole periods until a control arrives
    lag: 0  # the actuators' time constant, s

# seed: 0
# maximal: false  # true learns the largest set, rather than one made for filtering
# sharp: false  # with maximal, favour an exact edge over a smooth policy; not for unstable plants
# dt: null  # the control period, s
# horizon: null  # how long a state must stay safe to count as safe, s; a filter looks further if its backup needs to
# promise: forever  # or horizon: a filter keeps a state safe only that long, as when a battery must run out
# reserve: null  # the share of the control range that labels and the backup leave unused: 0.03, or 0 if maximal

network:
  # hidden: null  # such as [64, 64, 64]
  # beta: 10  # the sharpness of the softplus
  # frequency: 1  # the scale of the first layer's initial weights

backup:  # a filter's backup policy; more steps are the first thing to try if it admits too little
  # hidden: null
  # steps: null
  # rollouts: 256  # in each step, at most
  # learning_rate: 0.01

search:  # the first labels
  # method: beam  # or stochastic_beam, branch_and_bound, mppi, cem, icem, random_shooting, none
  # labels: null
  # grid: false  # place them on a regular grid
  # width: 8  # paths kept at each level, or sequences sampled in each iteration
  # steps: null  # the depth
  # step: null  # s
  # lookahead: null  # paths are ranked by their least c plus c this many seconds ahead; 0 is the paper's ranking
  # temperature: 0.05  # stochastic_beam
  # passes: 2  # branch_and_bound
  # iterations: 5  # the sampling methods
  # sigma: 0.35  # their noise, as a share of each control's largest magnitude

train:  # on the first labels and the PDE
  # steps: 500
  # batch: 512  # or full
  # optimizer: soap  # or adam
  # learning_rate: 3e-3
  # drop_at: null  # the step at which the rate drops tenfold; null warms up and then decays linearly
  # loss: robust  # or squared, the paper's
  # focus: null  # by the end, the robust loss concentrates within this share of c's mean from V = 0
  # sign_weight: 0.25  # the share of the robust loss that only asks for the right sign
  # caution: null  # a further weight on overestimates of V in the robust loss
  # weight_decay: null
  # pde_weight: 0.1  # λ in λ·PDE + (1 − λ)·data, or norm
  # pde_states: 50000
  # pde_grid: false
  # pde_batch: 256

refine:  # rounds of labels by rollout; more of them make V more exact
  # rounds: null
  # rollouts: null  # in each round
  # steps: null  # training steps in each round
  # batch: 1024
  # step: null  # a maximal fit's Euler step, s
  # pull: null  # how strongly a filter's backup is drawn away from the boundary: 0.3
  # revisits: null  # the share of a round's starts that lie next to the last round's errors
  # false_safe_cost: null  # the safe volume given up to remove one of false-safe volume: 1, or 15 if maximal

validation:
  # horizon: null  # s
  # step: null  # s
  # samples: 10000
  # episodes: 200  # for each hostile agent

plot:
  axes: [px, py]
  at: {vx: 1.5}

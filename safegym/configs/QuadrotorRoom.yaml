horizon: 4
plot: {at: {vx: 1.5}}
reserve: 0.1  # with less, its filter fails on a slightly different plant
refine: {rounds: 500, steps: 100, rollouts: 2500, revisits: 0.2}
validation: {floor: false}  # a floor on V would halve the admitted set

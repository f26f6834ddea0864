"""Lists the applied laws that are kept out of all tuning. Do not read on if you tune the search."""

from benchmarks.laws import Law

LAWS = [
    # Chemistry
    Law("arrhenius", "A*exp(-120.3*Ea/T)", {"A": (1, 10), "Ea": (4, 16), "T": (300, 700)}),
    Law("bet_isotherm", "18.3*vm*x/((1 - x)*(1 + 17.3*x))", {"vm": (1, 5), "x": (0.02, 0.7)}),
    Law("debye_huckel", "-0.509*z**2*sqrt(I)/(1 + 1.32*sqrt(I))", {"z": (1, 3), "I": (0.001, 0.3)}),
    Law("first_order_decay", "c0*exp(-0.37*t)", {"c0": (0.2, 2), "t": (0, 10)}),
    Law("freundlich_isotherm", "4.17*m*c**0.43", {"m": (0.5, 5), "c": (0.1, 20)}),
    Law(
        "nernst",
        "E0 - 0.026*ln(red/ox)/n",
        {"E0": (0.1, 0.5), "red": (0.01, 1), "ox": (0.01, 1), "n": (1, 3)},
    ),
    Law("second_order_decay", "c0/(1 + 0.83*c0*t)", {"c0": (0.2, 2), "t": (0, 10)}),
    Law("van_der_waals", "0.083*T/(V - 0.043) - 3.64/V**2", {"T": (310, 500), "V": (0.1, 1)}),
    # Biology
    Law("gompertz_growth", "A*exp(-3.24*exp(-0.41*t))", {"A": (1, 10), "t": (0, 12)}),
    Law("holling_type_3", "2.14*P*N**2/(6.35 + N**2)", {"P": (0.5, 5), "N": (0.1, 10)}),
    Law("metabolic_allometry", "3.41*M**0.734", {"M": (0.1, 100)}),
    Law("michaelis_menten", "7.42*E*S/(1.86 + S)", {"E": (0.2, 2), "S": (0.1, 15)}),
    Law("q10_respiration", "R*exp(0.083*T)", {"R": (0.5, 3), "T": (0, 35)}),
    Law("ricker_recruitment", "3.87*S*exp(-0.29*S)", {"S": (0.1, 15)}),
    Law(
        "two_compartment_dose",
        "D*(0.68*exp(-1.73*t) + 0.32*exp(-0.14*t))",
        {"D": (1, 10), "t": (0, 8)},
    ),
    Law("von_bertalanffy", "L*(1 - exp(-0.23*t))", {"L": (20, 120), "t": (0.5, 15)}),
    # Engineering
    Law("dittus_boelter", "0.023*Re**0.8*Pr**0.4", {"Re": (10_000, 100_000), "Pr": (0.7, 20)}),
    Law("drag_polar", "0.027 + 0.374*CL**2/AR", {"CL": (0.1, 1.5), "AR": (4, 12)}),
    Law(
        "ergun_pressure_drop",
        "0.15*mu*u*(1 - e)**2/(e**3*d**2) + 1.75*u**2*(1 - e)/(e**3*d)",
        {"mu": (1, 20), "u": (0.05, 0.5), "e": (0.35, 0.6), "d": (1, 5)},
    ),
    Law("fin_heat_loss", "3.18*dT*tanh(1.46*L)", {"dT": (10, 80), "L": (0.05, 2)}),
    Law("hall_petch", "70.6 + 23.4/sqrt(d)", {"d": (0.005, 0.25)}),
    Law(
        "isentropic_compression",
        "1.005*T*((p2/p1)**0.286 - 1)",
        {"T": (260, 330), "p2": (3, 12), "p1": (0.8, 2)},
    ),
    Law(
        "low_pass_gain",
        "V/sqrt(1 + (6.283*f*R*C)**2)",
        {"V": (1, 10), "f": (0.05, 2), "R": (0.5, 5), "C": (0.05, 0.5)},
    ),
    Law(
        "pipe_heat_loss",
        "6.283*k*L*(Ti - To)/ln(ro/ri)",
        {
            "k": (0.03, 0.2),
            "L": (1, 10),
            "Ti": (80, 200),
            "To": (0, 30),
            "ro": (6, 12),
            "ri": (1, 4),
        },
    ),
    # Dynamics
    Law("damped_oscillation", "A*exp(-0.27*t)*cos(2.45*t)", {"A": (0.5, 3), "t": (0, 8)}),
    Law(
        "damped_pendulum", "-0.34*w - 9.81*sin(th)/L", {"w": (-4, 4), "th": (-3, 3), "L": (0.5, 3)}
    ),
    Law(
        "forced_duffing",
        "-0.22*v + 1.14*x - 0.87*x**3 + 0.39*cos(1.26*t)",
        {"v": (-1.5, 1.5), "x": (-2, 2), "t": (0, 10)},
    ),
    Law("lotka_volterra", "1.13*x - 0.42*x*y", {"x": (0.5, 10), "y": (0.5, 6)}),
    Law("mackey_glass", "0.21*u/(1 + u**9.65) - 0.11*x", {"u": (0.3, 1.5), "x": (0.3, 1.5)}),
    Law(
        "newton_cooling",
        "Ta + (T0 - Ta)*exp(-0.16*t)",
        {"Ta": (5, 30), "T0": (50, 100), "t": (0, 20)},
    ),
    Law(
        "sir_infection", "0.47*S*I/N - 0.13*I", {"S": (100, 900), "I": (1, 100), "N": (1000, 2000)}
    ),
    Law("van_der_pol", "1.73*(1 - x**2)*v - x", {"x": (-2.5, 2.5), "v": (-4, 4)}),
]

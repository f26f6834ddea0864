"""Lists the applied laws that the search may be tuned on."""

from benchmarks.laws import Law

LAWS = [
    # Chemistry
    Law(
        "consecutive_reactions",
        "1.54*a0*(exp(-0.28*t) - exp(-0.81*t))",
        {"a0": (0.5, 2), "t": (0, 12)},
    ),
    Law("empirical_rate_law", "2.45*a**1.5*b**0.62", {"a": (0.1, 2), "b": (0.1, 2)}),
    Law(
        "henderson_hasselbalch",
        "4.76 + 0.434*ln(base/acid)",
        {"base": (0.02, 1), "acid": (0.02, 1)},
    ),
    Law(
        "langmuir_hinshelwood",
        "5.31*pa*pb/(1 + 1.27*pa + 0.46*pb)**2",
        {"pa": (0.1, 5), "pb": (0.1, 5)},
    ),
    Law("langmuir_isotherm", "3.62*p/(1 + 0.74*p)", {"p": (0.05, 10)}),
    Law("morse_potential", "4.75*(1 - exp(-1.94*(r - 0.741)))**2", {"r": (0.4, 3)}),
    Law("stern_volmer", "F0/(1 + 6.72*q)", {"F0": (10, 100), "q": (0, 1)}),
    Law(
        "van_deemter",
        "1.63*d + 2.28*D/u + 0.17*d**2*u/D",
        {"d": (1.5, 5), "D": (0.5, 2), "u": (0.3, 5)},
    ),
    # Biology
    Law("body_surface_area", "0.202*W**0.425*H**0.725", {"W": (10, 120), "H": (0.8, 2)}),
    Law(
        "competitive_inhibition",
        "V*S/(0.64*(1 + 2.35*I) + S)",
        {"V": (1, 10), "S": (0.1, 8), "I": (0, 3)},
    ),
    Law(
        "goldman_potential",
        "26.7*ln((Ko + 0.045*No)/(Ki + 0.045*Ni))",
        {"Ko": (2, 20), "No": (50, 160), "Ki": (80, 160), "Ni": (5, 50)},
    ),
    Law("haldane_growth", "0.92*S/(1.37 + S + 0.18*S**2)", {"S": (0.05, 20)}),
    Law("hill_saturation", "p**2.7/(28.4 + p**2.7)", {"p": (0.3, 12)}),
    Law("light_response", "14.8*tanh(0.36*I) - 1.27", {"I": (0, 12)}),
    Law("linear_quadratic_survival", "exp(-0.21*D - 0.037*D**2)", {"D": (0, 8)}),
    Law("logistic_growth", "K/(1 + 12.6*exp(-0.58*t))", {"K": (5, 50), "t": (0, 12)}),
    # Engineering
    Law(
        "manning_velocity",
        "1.486*R**0.667*sqrt(S)/n",
        {"R": (0.5, 8), "S": (0.0005, 0.02), "n": (0.012, 0.06)},
    ),
    Law("paris_crack_growth", "0.017*(s*sqrt(a))**3.2", {"s": (1, 4), "a": (0.5, 5)}),
    Law("ramberg_osgood", "s/2.07 + 0.13*s**5.3", {"s": (0.1, 2)}),
    Law("ranz_marshall", "2 + 0.552*sqrt(Re)*Pr**0.333", {"Re": (2, 800), "Pr": (0.6, 7)}),
    Law("schiller_naumann_drag", "24*(1 + 0.15*Re**0.687)/Re", {"Re": (1, 200)}),
    Law("shockley_diode", "Is*(exp(19.3*V) - 1)", {"Is": (1, 10), "V": (-0.1, 0.15)}),
    Law(
        "vehicle_road_load",
        "0.128*m + 0.006*A*v**2 + 9.81*m*sin(a)",
        {"m": (1, 3), "A": (0.5, 1.2), "v": (5, 40), "a": (-0.08, 0.08)},
    ),
    Law("weir_discharge", "1.84*(L - 0.2*H)*H**1.5", {"L": (1, 5), "H": (0.1, 1)}),
    # Dynamics
    Law("brusselator", "1.21 - 3.85*x + x**2*y", {"x": (0.3, 4), "y": (0.5, 5)}),
    Law("falling_with_drag", "9.81 - 0.26*A*v**2/m", {"A": (0.5, 2), "v": (0, 60), "m": (50, 110)}),
    Law("fitzhugh_nagumo", "v - v**3/3 - w + 0.58", {"v": (-2.2, 2.2), "w": (-0.5, 1.6)}),
    Law("glider", "v - 1.18*cos(th)/v", {"v": (0.4, 2.5), "th": (-3, 3)}),
    Law(
        "kuramoto",
        "w + 0.73*sin(b - a) + 0.41*sin(c - a)",
        {"w": (0.5, 2), "a": (-3, 3), "b": (-3, 3), "c": (-3, 3)},
    ),
    Law("lorenz", "x*(27.4 - z) - y", {"x": (-20, 20), "y": (-25, 25), "z": (2, 48)}),
    Law(
        "resonance_amplitude",
        "F/sqrt((3.61 - w**2)**2 + 0.29*w**2)",
        {"F": (0.5, 3), "w": (0.2, 4)},
    ),
    Law(
        "rosenzweig_macarthur",
        "0.86*x*(1 - 0.14*x) - 1.32*x*y/(1.75 + x)",
        {"x": (0.2, 7), "y": (0.2, 3)},
    ),
]

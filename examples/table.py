"""Fit a raw table that has text, gaps and dates, and predict with error bars."""

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

from fastbp.sklearn import TabularRegressor

# Made-up sales of flats. A frame from `pd.read_csv` goes in the same way.
random, count = np.random.default_rng(0), 2000
area, days = random.lognormal(4.2, 0.4, count), random.integers(1500, size=count)
district = random.choice(["centre", "harbour", "suburb"], count)
floor, has_lift = random.integers(8, size=count), random.random(count) < 0.5
frame = pd.DataFrame(
    {
        "listing": [f"A-{number}" for number in range(count)],
        "area": area,
        "district": district,
        "floor": np.where(random.random(count) < 0.1, " ", floor.astype(str)),
        "lift": has_lift,
        "sold": pd.Timestamp("2020-01-01") + pd.to_timedelta(days, unit="D"),
    }
)
by_area = np.where(district == "suburb", 3000, 5000) + days + np.where(has_lift, 80, -80) * floor
price = area * by_area * random.lognormal(0, 0.08, count)
frame, new, price, new_price = train_test_split(frame, price, random_state=0)

# fit would find the identifier by itself, and warn that it ignores it.
model = TabularRegressor(kinds={"listing": "identifier"}, random_state=0).fit(frame, price)

predicted, std = model.predict(new, return_std=True)
covered = np.mean(abs(predicted - new_price) < 2 * std)
print(dict(zip(frame.columns, model.column_kinds_, strict=True)))
print(f"R² {model.score(new, new_price):.3f}, and {covered:.0%} lie within two deviations")
listing = {"area": 80, "district": "Harbour", "floor": None, "lift": True, "sold": "2 May 2023"}
print(f"A new listing is worth {model.predict([listing])[0]:,.0f}")
assert model.score(new, new_price) > 0.93
assert 0.9 < covered < 0.995

"""Classify handwritten digits with early stopping, averaged weights and smoothed labels."""

from sklearn.datasets import load_digits

import fastbp

X, y = load_digits(return_X_y=True)
X, X_test, y, y_test = X[:1500] / 16, X[1500:] / 16, y[:1500], y[1500:]

net = fastbp.Network([64, 256, 128, 10], "relu", fastbp.CrossEntropy(smoothing=0.1), seed=0)
options = {"validation": 0.1, "metric": "accuracy", "patience": 15, "average": 0.99}
history = net.fit(X, y, epochs=100, batch_size=32, dropout=0.2, **options)
print(f"The best of {len(history.loss)} epochs validated at {max(history.metric):.1%}.")

net.frozen = ["weights.0", "biases.0"]  # The last epochs tune only the later layers.
net.fit(X, y, epochs=5, batch_size=32, optimizer=fastbp.Adam(1e-4))
net.save("digits.safetensors", training=False)  # Only what predictions need.

accuracy = (fastbp.load("digits.safetensors").predict(X_test).argmax(axis=1) == y_test).mean()
print(f"Test accuracy: {accuracy:.1%}")
assert accuracy > 0.9

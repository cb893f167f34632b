"""A table, in scikit-learn's pipeline."""

from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fastbp.sklearn import MLPClassifier

X, y = load_breast_cancer(return_X_y=True)
classifier = MLPClassifier(
    (64, 64), "gelu", dropout=0.1, class_weight="balanced", tol=1e-3, random_state=0
)
scores = cross_val_score(make_pipeline(StandardScaler(), classifier), X, y)
print(f"Accuracy over five folds: {scores.mean():.1%}")
assert scores.mean() > 0.95

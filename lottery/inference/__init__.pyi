from .classifier import Classifier as Classifier
from .evaluation import Evaluation as Evaluation
from .evaluation import Misclassification as Misclassification

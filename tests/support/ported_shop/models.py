from django.db import models


class Order(models.Model):
    email = models.TextField(default="")
    state = models.TextField(default="new")


class TaskRecord(models.Model):
    id = models.TextField(primary_key=True)
    path = models.TextField()
    state = models.TextField()
    outcome = models.TextField(default="")

from django.contrib import admin
from django.contrib.auth.models import Group
from django.http import HttpResponse
from django.urls import include, path
from django.views.decorators.csrf import csrf_exempt
from shop.jobs import find


@csrf_exempt
def order(request, name):
    Group.objects.create(name=name)
    handle = find.enqueue(name)
    if name == "bad":
        raise ValueError(name)
    return HttpResponse(handle.id)


urlpatterns = [
    path("admin/jobs/", include("duly.interop.django.urls")),
    path("admin/", admin.site.urls),
    path("orders/<name>", order),
]

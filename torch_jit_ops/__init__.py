from . import registrations

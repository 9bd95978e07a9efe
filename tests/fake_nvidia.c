/* A stand-in for NVIDIA's libcuda and libEGL: three cards, which EGL lists in another order than CUDA.
   FAKE_CUDA sets the driver's CUDA version, FAKE_STATUS what cuInit answers, and FAKE_NO_GRAPHICS a card that
   cannot draw. Every byte of a card's UUID is its number plus one. */
#include <stdlib.h>
#include <string.h>

static const char *names[] = {"H100", "V100", "Future"};
static const int capabilities[] = {90, 70, 140};
static int egl_order[] = {2, 0, 1, -1}; /* the last is Mesa's software device, which has no UUID */
static int visible[] = {0, 1, 2};
static int count = 3;

static int setting(const char *name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

int cuDriverGetVersion(int *version) { *version = setting("FAKE_CUDA", 13000); return 0; }

int cuInit(unsigned flags) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    if (list)
        for (count = 0; *list >= '0' && *list <= '2'; list += list[1] ? 2 : 1)
            visible[count++] = *list - '0';
    return setting("FAKE_STATUS", count ? 0 : 100);
}

int cuDeviceGetCount(int *out) { *out = count; return 0; }
int cuDeviceGet(int *card, int index) { *card = visible[index]; return 0; }
int cuDeviceGetName(char *name, int size, int card) { strcpy(name, names[card]); return 0; }
int cuDeviceGetUuid(char *uuid, int card) { memset(uuid, card + 1, 16); return 0; }

int cuDeviceGetAttribute(int *value, int attribute, int card) {
    *value = attribute == 75 ? capabilities[card] / 10 : capabilities[card] % 10;
    return 0;
}

static unsigned query_devices(int size, int **devices, int *found) {
    for (*found = 0; *found < 4; ++*found)
        devices[*found] = &egl_order[*found];
    return 1;
}

static unsigned query_binary(int *card, int name, int size, char *value, int *written) {
    if (*card < 0 || name != 0x335C)
        return 0;
    memset(value, *card + 1, *written = 16);
    return 1;
}

static int *get_display(unsigned platform, int *card, void *attributes) { return card; }

unsigned eglInitialize(int *card, int *major, int *minor) { return *card != setting("FAKE_NO_GRAPHICS", -2); }

void *eglGetProcAddress(const char *name) {
    if (!strcmp(name, "eglQueryDevicesEXT")) return query_devices;
    if (!strcmp(name, "eglQueryDeviceBinaryEXT")) return query_binary;
    if (!strcmp(name, "eglGetPlatformDisplayEXT")) return get_display;
    return NULL;
}

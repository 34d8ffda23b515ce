// Informer is what a team would run in place of ksr: client-go's informers, tuned. It fills its caches,
// prints "ready", and follows the cluster until it is stopped. It writes nothing and computes nothing.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"strings"
	"time"

	core "k8s.io/api/core/v1"
	networking "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/clientcmd"
)

type kind struct {
	group  schema.GroupVersion
	sample runtime.Object
}

var kinds = map[string]kind{
	"endpoints":       {core.SchemeGroupVersion, &core.Endpoints{}}, //lint:ignore SA1019 the contiv schema has them
	"namespaces":      {core.SchemeGroupVersion, &core.Namespace{}},
	"networkpolicies": {networking.SchemeGroupVersion, &networking.NetworkPolicy{}},
	"nodes":           {core.SchemeGroupVersion, &core.Node{}},
	"pods":            {core.SchemeGroupVersion, &core.Pod{}},
	"services":        {core.SchemeGroupVersion, &core.Service{}},
}

func main() {
	kubeconfig := flag.String("kubeconfig", "", "the file that names the cluster")
	resources := flag.String("resources", "pods", "the resources to follow, separated by commas")
	compress := flag.Bool("compress", false, "ask for lists in gzip")
	node := flag.String("node", "", "print a line for each change to a pod on this node")
	whois := flag.String("whois", "", "keep only who has each address, and print the owners of these, separated by spaces")
	flag.Parse()
	if err := run(*kubeconfig, strings.Split(*resources, ","), *compress, *node, strings.Fields(*whois)); err != nil {
		log.Fatal(err)
	}
}

// run starts the informers. client-go streams its lists, unless the variable KUBE_FEATURE_WatchListClient is false.
func run(kubeconfig string, resources []string, compress bool, node string, addresses []string) error {
	config, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
	if err != nil {
		return err
	}
	// The scheme has only the two API groups in use. The usual client set would load every group.
	scheme := runtime.NewScheme()
	groups := runtime.NewSchemeBuilder(core.AddToScheme, networking.AddToScheme)
	if err := groups.AddToScheme(scheme); err != nil {
		return err
	}
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	config.ContentType = runtime.ContentTypeProtobuf
	config.DisableCompression = !compress
	config.QPS = -1

	ctx := context.Background()
	var synced []cache.DoneChecker
	caches := map[string]cache.Indexer{}
	for _, resource := range resources {
		informer, err := newInformer(*config, resource, len(addresses) > 0)
		if err != nil {
			return err
		}
		if resource == "pods" && node != "" {
			if _, err := informer.AddEventHandler(printChanges(node)); err != nil {
				return err
			}
		}
		caches[resource] = informer.GetIndexer()
		go informer.RunWithContext(ctx)
		synced = append(synced, informer.HasSyncedChecker())
	}
	cache.WaitFor(ctx, "", synced...)
	for _, address := range addresses {
		if err := printOwner(caches, address); err != nil {
			return err
		}
	}
	fmt.Println("ready")
	select {}
}

func newInformer(config rest.Config, resource string, isForAddresses bool) (cache.SharedIndexInformer, error) {
	kind, known := kinds[resource]
	if !known {
		return nil, fmt.Errorf("-resources: %q is not one of the six that the contiv schema has", resource)
	}
	config.GroupVersion, config.APIPath = &kind.group, "/apis"
	if kind.group.Group == "" {
		config.APIPath = "/api"
	}
	client, err := rest.RESTClientFor(&config)
	if err != nil {
		return nil, err
	}
	transform, indexers := trim, cache.Indexers{}
	if isForAddresses {
		transform, indexers[byAddress] = trimToOwner, addressesOf
	}
	informer := cache.NewSharedIndexInformer(cache.NewListWatchFromClient(client, resource, "", fields.Everything()), kind.sample, 0, indexers)
	return informer, informer.SetTransform(transform)
}

// printChanges prints a line for each change, with the Unix time in nanoseconds, the pod, and the pod's stage.
func printChanges(node string) cache.ResourceEventHandler {
	report := func(object any, isGone bool) {
		pod, isPod := object.(*core.Pod)
		if !isPod || pod.Spec.NodeName != node {
			return
		}
		stage := "placed"
		if isGone {
			stage = "gone"
		} else if pod.Status.PodIP != "" {
			stage = "addressed"
		}
		fmt.Printf("%d %s/%s %s\n", time.Now().UnixNano(), pod.Namespace, pod.Name, stage)
	}
	return cache.ResourceEventHandlerFuncs{
		AddFunc:    func(object any) { report(object, false) },
		UpdateFunc: func(_, object any) { report(object, false) },
		DeleteFunc: func(object any) { report(object, true) },
	}
}
